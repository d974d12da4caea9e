"""What ends the demo early is told as an error, and not as a traceback."""

from unittest import mock

import pytest

from triton_lora.errors import Outage
from triton_lora.sandbox.demo.story import Story


def test_a_rollout_that_does_not_end():
    session = mock.Mock()
    session.watch.side_effect = TimeoutError("lora/support did not get there")

    with pytest.raises(Outage, match="did not get there"):
        Story(mock.MagicMock(), session)._roll_out({}, "Ready")


def test_weights_that_cannot_be_downloaded(tmp_path):
    from triton_lora.sandbox.demo import training

    with (
        mock.patch.object(training, "torch"),
        mock.patch.object(training, "transformers") as transformers,
    ):
        transformers.AutoModelForSequenceClassification.from_pretrained.side_effect = OSError()
        with pytest.raises(Outage, match="Cannot download"):
            training.Trainer().train("billing", tmp_path)
