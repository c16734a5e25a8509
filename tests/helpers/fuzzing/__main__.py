"""A long run that goes on after a failure, and counts: `python -m fuzzing SEED COUNT [ROUTE]`.

A route is a function of `routes.py`, or `onnx`.
"""

import gc
import logging
import random
import sys
import traceback
import warnings
from collections import Counter

import torch

from fuzzing import routes
from fuzzing.cases import Unsettled, Untraceable, new_case, try_case
from fuzzing.onnx_cases import try_onnx_case


def try_program(seed, number, only=None):
    if only == "onnx":
        try_onnx_case(seed, number)
        return
    shares = {getattr(routes, only): 1} if only else routes.SHARES
    chance = random.Random(f"{seed} {number}")
    (route,) = chance.choices([*shares], [*shares.values()])
    case = new_case(chance.randrange, route)
    try:
        try_case(case)
    except Exception as error:
        error.add_note(repr(case))
        raise


def main(seed, count, only=None):
    outcomes = Counter()
    for number in range(int(count)):
        try:
            try_program(seed, number, only)
            outcomes["passed"] += 1
        except Untraceable:
            outcomes["refused by torch"] += 1
        except Unsettled:
            outcomes["changed by a second run"] += 1
        except Exception:
            outcomes["failed"] += 1
            print(f"program {number} of seed {seed}:\n{traceback.format_exc()}")
        if (number + 1) % 1000 == 0 or number + 1 == int(count):
            print(f"seed {seed}: {dict(outcomes)}", flush=True)
    return bool(outcomes["failed"])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    gc.freeze()
    sys.exit(main(*sys.argv[1:]))
