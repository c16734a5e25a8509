"""Taking back an attempt at a graph."""

import torch
from graphs import captured

from rewrite_engine import Limits
from rewrite_engine.api.optimizing import new_pipeline
from rewrite_engine.frontend import Options
from rewrite_engine.frontends.pytorch.models.frontend import TorchFrontend


def attempt(pipeline):
    module = captured(lambda x: x.t().sin().t().cos().t(), torch.randn(2, 3))
    pipeline.run(TorchFrontend(module, Options()))


def test_rolling_back_forgets_all_but_the_time():
    pipeline = new_pipeline(None, None, None)
    attempt(pipeline)
    report, egraphs = pipeline.report, list(map(id, pipeline.egraphs))
    mark, marked = pipeline.checkpoint(), report.to_dict()
    # Twice, since a mark must outlast its use.
    for limits in (Limits(iterations=1), Limits()):
        pipeline.limits = limits
        attempt(pipeline)
        later = report.to_dict()
        assert all(later[key] != marked[key] for key in ("before", "rules", "remaining", "seconds"))
        pipeline.roll_back(mark)
        assert pipeline.report is report
        assert report.to_dict() == marked | {"seconds": later["seconds"]}
        assert list(map(id, pipeline.egraphs)) == egraphs
