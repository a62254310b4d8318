"""What was released keeps working. `make lint` holds the schema against `schema.binpb`."""

from pathlib import Path

import every_optimizer as run
import on_two_ranks
import pytest
import torch
import torch.distributed.checkpoint as dcp
from optional import need_torchrec

import tzopt

HERE = Path(__file__).parent


@pytest.mark.parametrize("how", ["torch", "dcp", "tzopt"])
@pytest.mark.parametrize("format", sorted(HERE.glob("format_*")), ids=lambda path: path.name)
def test_every_optimizer_goes_on_as_the_release_did(format, how, caplog):
    folder, (model, optimizer) = format / "every_optimizer", run.make_pair()
    both = {"model": model, "optimizer": optimizer}
    if how == "torch":
        for name, state in torch.load(folder / "state.pt", weights_only=True).items():
            both[name].load_state_dict(state)
    elif how == "dcp":
        dcp.load(both, checkpoint_id=folder / "checkpoint")
    else:
        tzopt.load_checkpoint(folder / "checkpoint", model, optimizer)
    assert [record.message for record in caplog.records if record.name == "tzopt"] == []
    resumed = run.train(model, optimizer, range(run.STOP, run.END))
    torch.testing.assert_close(resumed, torch.load(folder / "end.pt"))
    torch.testing.assert_close(resumed, run.train(*run.make_pair(), range(run.END)))


def resumed_on_two_ranks(name, folder):
    model, optimizer = on_two_ranks.make_pair(name)
    if has_a_class := name == "state_sharding":
        with pytest.raises(tzopt.CheckpointError, match=r"fractions\.Fraction.*weights_only=False"):
            tzopt.load_checkpoint(folder / "checkpoint", model, optimizer)
    path = folder / "checkpoint"
    extra = tzopt.load_checkpoint(path, model, optimizer, weights_only=not has_a_class)
    steps = slice(on_two_ranks.STOP, on_two_ranks.END)
    return extra, on_two_ranks.train(name, model, optimizer, steps)


@pytest.mark.parametrize(
    "folder",
    sorted(f for name in on_two_ranks.CONFIGS for f in HERE.glob(f"format_*/{name}")),
    ids=lambda path: f"{path.parent.name}-{path.name}",
)
def test_two_ranks_go_on_as_the_release_did(two_ranks, folder):
    if folder.name == "tables":
        need_torchrec()
    extra, resumed = two_ranks(resumed_on_two_ranks, folder.name, folder)[0]
    assert extra["batch"] == on_two_ranks.STOP
    # The last bit depends on the CPU that recorded it.
    torch.testing.assert_close(resumed, torch.load(folder / "end.pt"), rtol=0, atol=1e-6)
