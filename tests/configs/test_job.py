import pytest

from patchline import PatchlineError
from patchline.configs.build import build_job, parse_assignment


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
        ("loader=x", r"loader is a section.*loader\.batch_size"),
        ("processor.max_soft_token=70", r"did you mean processor\.max_soft_tokens"),
        ("features.pooling=clss", "did you mean cls"),
        ("run.shard=2/2", "I from 0 to N - 1"),
        ("run.workers=2", r"need run\.ray"),
        ("loader.augment.crop_scale=[0.5, 1]", "no effect without crop"),
        ("loader.batch_size", "KEY=VALUE"),
        ("processor.size={", "not a YAML value"),
    ],
)
def test_mistakes(assignment, message):
    with pytest.raises(PatchlineError, match=message):
        job(assignment)
