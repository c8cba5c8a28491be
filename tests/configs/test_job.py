import pytest

from patchline import PatchlineError
from patchline.configs.job import build_job, parse_assignment


def job(*assignments):
    return build_job(dict(map(parse_assignment, assignments)))


def test_values_are_yaml_except_where_the_key_takes_text():
    built = job(
        "processor.size={height: 3, width: 4}", "processor.size.width=5", "model.revision=1.10", "loader.strict=true"
    )
    assert built.processor == {"size": {"height": 3, "width": 5}}
    assert (built.model.revision, built.loader.strict) == ("1.10", True)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("loader.batchsize=2", r"did you mean loader\.batch_size"),
        ("lodaer.batch_size=2", r"did you mean loader\.batch_size"),
        ("dim=128", r"did you mean features\.dim"),
        ("max_soft_tokens=70", r"did you mean processor\.max_soft_tokens"),
        ("loader.batch_size=0", r"loader\.batch_size is 0"),
        ("model=x", r"model is a section.*model\.name"),
        ("loader.batch_size", "KEY=VALUE"),
        ("processor.size={", "not a YAML value"),
    ],
)
def test_mistakes(assignment, message):
    with pytest.raises(PatchlineError, match=message):
        job(assignment)
