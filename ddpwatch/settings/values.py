"""The settings in force."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ddpwatch import urls

Address = tuple[str, int]


@dataclass(frozen=True)
class Settings:
    dir: Path = Path("ddpwatch-runs")
    name: str | None = None
    on_hang: str = "restart"
    hang_timeout_s: float | None = None
    max_stall_s: float | None = None
    on_overheat: str = "warn"
    check_weights: str = "warn"
    check_weights_cuda: bool = True
    log_format: str = "auto"
    log_to: tuple[str, ...] = field(default=(), repr=False)
    metrics: Address | None = None
    notify: str | None = field(default=None, repr=False)
    on_incident: str | None = field(default=None, repr=False)
    warm_restart: bool = False
    max_restarts: int = 0
    pass_exit_code: bool = False
    restart_args: tuple[str, ...] = field(default=(), repr=False)
    rescue: Path | None = None
    rescue_every_s: float | None = None
    rescue_cuda: bool = True
    adapt_trainers: bool = True
    resume_from: str | None = None
    store: Address | None = None
    token: str | None = field(default=None, repr=False)
    # By key: the flag, variable or file that gave the value.
    sources: Mapping[str, str] = field(default_factory=dict, compare=False)
    files: tuple[Path, ...] = field(default=(), compare=False)
    warnings: tuple[str, ...] = field(default=(), compare=False)  # of what was ignored

    @property
    def secrets(self) -> set[str]:
        """Says what must not be repeated, even if the job quotes it."""
        found = {self.token} if self.token else set()
        for url in self.log_to:
            found |= urls.parse(url, urls.COLLECTORS).secrets
        if self.notify:
            found |= {self.notify, *urls.parse(self.notify, urls.WEBHOOKS).secrets}
        return found
