"""The recipes in configs/ and the programs in examples/, run as a user runs them."""

import os
import re
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import daily
import mixture_of_experts as moe
import muon
import pytest
import resume
import torch
from optional import need_torchrec
from torch import nn

import tzopt

ROOT = Path(__file__).parents[1]
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}
TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
TORCHRUN += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"


class Everything(nn.Module):
    """Has each name that a recipe's rules select."""

    def __init__(self, sparse):
        super().__init__()
        self.user, self.item = (nn.Embedding(8, 4, sparse=sparse) for _ in range(2))
        names = ("encoder", "layers", "physics", "decoder", "head")
        self.stack = OrderedDict((name, nn.Linear(4, 4)) for name in names)
        for name, layer in self.stack.items():
            self.add_module(name, layer)

    def forward(self, ids):
        return nn.Sequential(self.stack)(self.user(ids) + self.item(ids)).square().mean()


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.config")), ids=lambda path: path.stem)
def test_a_recipe_is_clean_and_trains(one_rank, path):
    assert tzopt.check(path) == []
    assert path.read_text().startswith("# proto-file: tzopt/protos/train.proto\n# proto-message: ")
    config = tzopt.load(path)
    model, ids = Everything(config.HasField("sparse_optimizer")), torch.arange(8)
    optimizer = tzopt.build(config, model, 100 if path.stem == "demo" else None)
    before, losses = {n: p.clone() for n, p in model.named_parameters()}, []
    for _ in range(100):
        optimizer.zero_grad()
        (loss := model(ids)).backward()
        optimizer.step()
        losses.append(loss.item())
    still = [name for name, p in model.named_parameters() if torch.equal(p, before[name])]
    assert still == (["decoder.weight", "decoder.bias"] if path.stem == "multi_adam" else [])
    # That one's comment says that it can diverge.
    assert (min(losses[1:]) if path.stem == "t5_high_rate" else losses[-1]) < losses[0]


def output_of(*arguments):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=ONE_THREAD, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def rmse(output):
    return float(re.search(r"held-out RMSE (\S+) \(mean alone 1\.3\d\d\)\n$", output)[1])


def test_three_days_with_a_vocabulary_that_grows(tmp_path):
    assert max(daily.main(tmp_path)) < 1.25  # the mean alone has 1.33


def test_muon_trains_a_small_transformer():
    assert muon.main(steps=40) < 3  # the bytes' own frequencies give about 3.1


def test_the_dispatchers_example():
    need_torchrec()
    assert rmse(output_of("examples/dispatcher.py")) <= 1.25


def test_the_demo_on_two_ranks():
    assert rmse(output_of(*TORCHRUN.split(), "examples/demo.py")) <= 1.22


def test_the_demo_without_torchrec_says_so():
    code = "import runpy, sys; sys.modules['torchrec'] = None; sys.path.insert(0, 'examples')\n"
    output = output_of("-c", code + "runpy.run_path('examples/demo.py', run_name='__main__')")
    assert "plain tables" in output and rmse(output) <= 1.22


def test_serial_gloo_survives_overlapping_sparse_reductions():
    """With torch's own "gloo" in its place, this aborts nearly every time."""
    code = """
import sys; sys.path.insert(0, "examples")
import serial_gloo, torch, torch.distributed as dist
dist.init_process_group(serial_gloo.BACKEND, store=dist.HashStore(), rank=0, world_size=1)
gradients = [torch.eye(4).to_sparse(1) for _ in range(8)]
for _ in range(4000):
    for work in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
        work.wait()
dist.destroy_process_group()
print(sum(gradients[1:], gradients[0]).sum().item())
"""
    assert float(output_of("-c", code)) == 8 * 4


def test_an_example_exits_cleanly_while_gloo_has_work_left():
    """Without the wait in `process_group`, this often aborts."""
    code = """
import sys; sys.path.insert(0, "examples")
import embeddings, torch, torch.distributed as dist
with embeddings.process_group():
    kept_alive = dist.group.WORLD  # as a wrapped model or a device mesh does
    tensors = [torch.ones(10) for _ in range(3000)]
    sys.setswitchinterval(1)
    while tensors:
        dist.all_reduce(tensors.pop(), async_op=True)
print(dist.is_initialized())
"""
    assert output_of("-c", code) == "False\n"


def test_twhin_on_two_ranks():
    output = output_of(*TORCHRUN.split(), "examples/twhin.py")
    assert float(re.search(r"false one (\S+)%", output)[1]) > 85


def test_a_killed_run_ends_with_the_same_weights(tmp_path, capsys):
    command = [sys.executable, "examples/resume.py", tmp_path / "killed"]
    with subprocess.Popen(command, cwd=ROOT, env=ONE_THREAD, stdout=subprocess.PIPE) as process:
        next(line for line in process.stdout if line.startswith(b"step 75:"))  # in mid-window
        process.kill()
    resumed = resume.main(tmp_path / "killed")
    assert 75 <= int(re.match(r"resumed at step (\d+)", capsys.readouterr().out)[1]) < 400
    assert resumed == resume.main(tmp_path / "whole")


def test_experts_that_resume_on_another_layout_equal_one_process(tmp_path):
    """It stops after 5 steps, which is in mid-window."""
    on_four = TORCHRUN.replace("node 2", "node 4").split()
    output = output_of(*on_four, "examples/mixture_of_experts.py", tmp_path / "run", "--steps=10")
    assert "2 stages x 2, step 4:" in output and "4 stages x 1, step 9:" in output
    tzopt.load_checkpoint(tmp_path / "run", resumed := moe.Transformer(), None)

    model = moe.Transformer()
    groups = [
        {"params": [p], "lr": 0.001 if "router" in name else 0.01}
        for name, p in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.1, eps=1e-6)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    for step in range(0, 10, 2):
        rows = torch.cat([moe.batch_at(step), moe.batch_at(step + 1)])
        optimizer.zero_grad()
        moe.loss_of(model(rows[:, :-1]), rows[:, 1:]).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=1e-5)
