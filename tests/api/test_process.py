"""The caller's process: its forks, its signals, its own HiGHS and its temporary folders."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import highspy
import pytest
import torch
from optimizing import Function
from processes import python

from rewrite_engine import optimize

FORKING = """
import gc, multiprocessing, os, sys, threading, torch
from rewrite_engine import optimize

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        # Large enough for torch to fold it on several threads.
        self.bias = torch.nn.Parameter(torch.rand(40, 50, 60))

    def forward(self, x):
        return (x.permute(2, 0, 1) + self.bias).relu().permute(1, 2, 0)

def permutes_left(_=None):
    return optimize(program, verify=True).report.after.permutes

def in_child(work):
    if not (child := os.fork()):
        work()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0

def say(who):
    print(who, permutes_left(), flush=True)

def family():
    say("child")
    in_child(lambda: say("grandchild"))
    say("child")

program = torch.export.export(Model(), (torch.rand(50, 60, 40),))
gc.freeze()
in_child(lambda: say("early child"))
say("parent")
in_child(gc.collect)
in_child(family)
# Each task gets a new worker, which the pool forks from a thread of its own.
with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    print("pool", *pool.map(permutes_left, range(2), chunksize=1))
say("parent")
"""

INTERRUPTED = """
import os, random, signal, sys, threading, time
import highspy, torch
from rewrite_engine import Limits, optimize

class Knot(torch.nn.Module):
    def forward(self, x):
        choose, sums = random.Random(7), [x]
        for _ in range(45):
            left, right = choose.choice(sums), choose.choice(sums)
            orders = [choose.sample(range(4), 4) for _ in range(2)]
            sums.append(left.permute(orders[0]) * right.permute(orders[1]))
        return sums[1:]

heard, run = threading.Event(), highspy.Highs.run

def press_ctrl_c(_):
    if not heard.is_set():
        os.kill(os.getpid(), signal.SIGINT)
        # HiGHS stands still, so the caller must hear of it without HiGHS's help.
        heard.wait()
        threading.main_thread().join()
        while sys.argv[1] == "twice":
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGINT)

def watched(solver):
    solver.cbMipInterrupt.subscribe(press_ctrl_c)
    status = run(solver)
    if heard.is_set():
        print(solver.getModelStatus().name)
    return status

highspy.Highs.run = watched
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    optimize(Knot(), torch.rand(2, 2, 2, 2), limits=Limits(seconds=1000))
except KeyboardInterrupt:
    print("heard")
    heard.set()
"""


def test_forked_processes_optimize_and_exit():
    done = python("-c", FORKING, environment={"OMP_NUM_THREADS": "2"})
    assert done.returncode == 0, done.stderr
    expected = ["early child 0", "parent 0", "child 0", "grandchild 0", "child 0", "pool 0 0"]
    assert done.stdout.splitlines() == [*expected, "parent 0"]
    assert "Traceback" not in done.stderr and "panic" not in done.stderr


@pytest.mark.parametrize(
    ("presses", "status", "lines"),
    [("once", 0, ["heard", "kInterrupt"]), ("twice", 130, ["heard"])],
)
def test_ctrl_c_in_the_solver_is_raised_at_once_and_the_exit_is_orderly(presses, status, lines):
    done = python("-c", INTERRUPTED, presses)
    assert (done.returncode, done.stdout.splitlines()) == (status, lines), done.stderr


def own_solve(threads):
    solver = highspy.Highs()
    solver.silent()
    solver.setOptionValue("threads", threads)
    solver.addVar(1, 2)
    return solver.run()


def our_solve():
    def forked(_, x):
        y = x.permute(1, 2, 0)
        return y.sin().permute(2, 0, 1) + x, y.cos().permute(2, 0, 1), y.tanh()

    report = optimize(Function(forked), torch.rand(2, 3, 4)).report
    return report.after.permutes, report.optimal


@pytest.mark.parametrize("is_caller_first", [False, True])
def test_the_callers_highs_has_its_own_number_of_threads(is_caller_first, monkeypatch):
    # With no room for a table, the choice is the solver's.
    monkeypatch.setattr("rewrite_engine.extract.narrowing.LARGEST_TABLE", -1)
    monkeypatch.setattr("rewrite_engine.extract.narrowing.LARGEST_COARSE_TABLE", -1)
    statuses, run = [], highspy.Highs.run
    monkeypatch.setattr(highspy.Highs, "run", lambda solver: statuses.append(run(solver)))

    def both():
        if is_caller_first:
            own_solve(threads=3)
        assert our_solve() == (1, True)
        own_solve(threads=3)

    # HiGHS remembers the number for each thread, so this takes a new one.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(both).result()
    assert len(statuses) > 1 + is_caller_first
    assert set(statuses) == {highspy.HighsStatus.kOk}


def test_a_full_shared_memory_folder_stops_nothing():
    private = "unshare", "--map-root-user", "--mount", "sh", "-c"
    fill = "mount -t tmpfs -o size=4k tmpfs /dev/shm && head -c 4096 /dev/zero > /dev/shm/full"
    if not shutil.which("unshare") or subprocess.run([*private, fill]).returncode:
        pytest.skip("this user cannot have mounts of its own")
    done = python("-m", "rewrite_engine", "demo", before=[*private, f'{fill} && exec "$@"', "sh"])
    assert done.returncode == 0, done.stderr
    assert "fuse_permutes" in done.stdout
