import re

from ddpwatch.diagnose.hangs.advice import Advice
from tests.support.harness import ROOT


def test_the_manual_has_the_condition_of_each_piece_of_advice():
    rows = re.findall(r"^\| (.*?) \| .* \|$", (ROOT / "docs/advice.md").read_text(), re.M)
    assert rows[1:] == [advice.condition for advice in Advice]
