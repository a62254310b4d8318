"""What was released keeps working. `make lint` holds the schema against `schema.binpb`."""

from pathlib import Path

import every_optimizer as run
import public_surface
import pytest
import torch
import torch.distributed.checkpoint as dcp

import tzopt
from tzopt.diagnostics import codes

HERE = Path(__file__).parent


def test_every_released_name_signature_flag_code_and_limit_is_still_there():
    released = (HERE / "public_surface.txt").read_text().splitlines()
    assert set(released) - set(public_surface.facts(codes.ERRORS, codes.WARNINGS)) == set()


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
