"""Trainer with the libraries that real jobs put around it. `make test-trainers` installs them."""

import os
import re
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.support.rescued import own_events, results, start, steps
from tests.support.trainers import LIGHTNING, MODULES, TRAINER

DEEPSPEED_ENV = {
    "DS_ACCELERATOR": "cpu",
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
}
LORA = """
import os, faults, datasets, peft, torch, trl
from transformers import set_seed

class Tuner(trl.SFTTrainer):
    def training_step(self, model, inputs, *more):
        faults.point(self.state.global_step)
        samples = " ".join(self.processing_class.batch_decode(inputs["input_ids"]))
        print("trains", self.state.global_step, samples.replace("<|endoftext|>", ""), flush=True)
        return super().training_step(model, inputs, *more)

set_seed(0)
rows = datasets.Dataset.from_dict({"text": [f"Sample #{n} is here." for n in range(48)]})
args = trl.SFTConfig("out", use_cpu=True, bf16=False, per_device_train_batch_size=2, max_length=8,
                     num_train_epochs=1, learning_rate=0.01, save_steps=9, report_to=[],
                     disable_tqdm=True, gradient_checkpointing=False)
adapter = peft.LoraConfig(r=4, lora_dropout=0.1, fan_in_fan_out=True)
trainer = Tuner("distilbert/distilgpt2", args, train_dataset=rows, peft_config=adapter)
trainer.train()
faults.result([p for p in trainer.model.parameters() if p.requires_grad])
"""


def killed_and_preempted(launch, source, faults, **options):
    """Returns the two runs, and the one with no fault."""
    flags = "--rescue=kept", "--max-restarts=1"
    first = start(launch, source, *flags, faults=faults, **options).finish(143, 600)
    kept = sum(path.stat().st_size for path in (launch.folder / "kept").rglob("*"))
    last = start(launch, source, *flags, faults=faults, **options).finish(0, 600)
    calm = start(launch.within("calm"), source, watched=False, **options).finish(0, 600)
    assert results(last) == results(calm) != []
    assert len(last.events("rescue_loaded")) == 2
    assert not last.events("rescue_failed") and not last.events("adapter_skipped")
    return first, last, calm, kept


def test_a_lora_fine_tune_under_trl_sees_each_sample_once(launch):
    first, last, calm, kept = killed_and_preempted(
        launch, LORA, "preempt!:0@3 kill!:0@12", modules=("trl.trainer.sft_trainer",)
    )

    def samples(*runs):
        """A step that was done again counts once, with the samples of its last time."""
        by_step = dict(
            pair for run in runs for pair in re.findall(r"trains (\d+) (.*)", run.stdout)
        )
        return Counter(re.findall(r"#(\d+)", " ".join(by_step.values())))

    assert samples(first, last) == samples(calm) == Counter(map(str, range(48)))
    assert kept < 8e6  # the tokenizer is most of it; the model is 329 MB
    assert sorted(os.listdir(last.folder / "out")) == sorted(os.listdir(calm.folder / "out"))


@pytest.mark.parametrize("stage", [2, 3])
def test_trainer_with_deepspeed_zero(launch, stage):
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
    }
    source = TRAINER.replace(
        '"out", use_cpu', f'"out", deepspeed={config}, optim="adamw_torch", use_cpu'
    )
    gathered = """
    import deepspeed
    assert trainer.is_deepspeed_enabled
    with deepspeed.zero.GatheredParameters(list(net.parameters())):
        faults.result(net,"""
    source = source.replace('eval_strategy="epoch", ', "")
    source = source.replace("\n    faults.result(net,", gathered)
    env = {"EPOCHS": 3, "SAVE_STEPS": 35, **DEEPSPEED_ENV}
    killed_and_preempted(launch, source, "preempt!:0@3 kill!:1@45", ranks=2, env=env)


DEEPSPEED = """
import os, deepspeed, torch
CURED, RANK = os.environ["DDPWATCH_ATTEMPT"] == "1", int(os.environ["RANK"])
deepspeed.init_distributed("gloo")
config = {{"train_micro_batch_size_per_gpu": 4, "zero_optimization": {{"stage": {stage}}}}}
config["zero_optimization"]["reduce_bucket_size"] = 1000
{before}
net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 1))
optimizer = torch.optim.AdamW(net.parameters())
engine = deepspeed.initialize(model=net, optimizer=optimizer, config=config)[0]
for step in range(6):
    engine.backward(engine(torch.randn(4, 8)).sum())
    engine.step()
    {in_step}
"""
SAVE = """if step == 3 and (RANK == 0 or CURED):
        engine.save_checkpoint("out")  # here"""
MISTAKES = {
    "a save on rank 0 under ZeRO-2": (2, "", SAVE, "the library decides which of them write"),
    "a save on rank 0 under ZeRO-3": (3, "", SAVE, "the library decides which of them write"),
    "a batch size for one rank": (
        2,
        "CURED or config.update(train_batch_size=4, gradient_accumulation_steps=1)",
        "",
        "Leave train_batch_size out",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_under_deepspeed_is_named_and_the_advice_cures_it(launch, name):
    stage, before, in_step, advice = MISTAKES[name]
    script = DEEPSPEED.format(stage=stage, before=before, in_step=in_step)
    run = launch.torchrun(script, "--max-restarts=1", env=DEEPSPEED_ENV).finish(0, 600)
    assert advice in run.verdict["advice"]
    assert len(run.events("job_started")) == 2
    if in_step:
        assert re.search(r"^  .* train\.py:\d+ .*# here", run.stderr, re.M)


def with_logger(library, name):
    if library == "Trainer":
        return TRAINER.replace('["tensorboard"]', f'["{name}"]')
    made = {"wandb": 'WandbLogger(save_dir=".")', "mlflow": "MLFlowLogger()"}[name]
    return re.sub(r"logger=getattr.*,\n", f"logger=loggers.{made},\n", LIGHTNING)


def restarted(launch, source, **variables):
    env = {"EPOCHS": 1, "SAVE_STEPS": 7, **variables}
    run = start(launch, source, "--max-restarts=1", faults="kill!:0@12", env=env, modules=MODULES)
    assert steps(run.finish(0), "rescue_loaded") == [7] and not own_events(run, "adapter_skipped")
    return run


@pytest.mark.parametrize("library", ["Trainer", "Lightning"])
def test_wandb_goes_on_in_the_same_run(launch, library):
    quiet = {"WANDB_ERROR_REPORTING": "false", "WANDB_CONFIG_DIR": ".", "WANDB_CACHE_DIR": "."}
    restarted(launch, with_logger(library, "wandb"), **quiet)
    folders = [path.name for path in launch.folder.glob("wandb/offline-run-*")]
    assert len(folders) == 2 and len({name.rpartition("-")[2] for name in folders}) == 1


@pytest.mark.parametrize("library", ["Trainer", "Lightning"])
def test_mlflow_goes_on_in_the_same_run(launch, library):
    store = {"MLFLOW_TRACKING_URI": f"file:{launch.folder}/runs", "MLFLOW_ALLOW_FILE_STORE": "true"}
    source = with_logger(library, "mlflow").replace("Logger()", "Logger(tracking_uri='file:runs')")
    restarted(launch, source, MLFLOW_DISABLE_TELEMETRY="true", **store)
    (path,) = launch.folder.glob("runs/*/*/metrics/loss" + "_step" * (library == "Lightning"))
    logged = {}
    for _, value, step in (line.split()[:3] for line in path.read_text().splitlines()):
        assert logged.setdefault(int(step), value) == value
    assert min(logged) < 7 < 12 < max(logged)
