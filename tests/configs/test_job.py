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


def test_each_of_several_models_takes_what_it_does_not_set_from_the_job():
    shared = "model.dtype=float16", "features.dtype=float16", "features.pooling=cls", "processor.resample=2"
    own = "models.b.features.pooling=model", "models.b.features.classes=[no, 1]", "models.b.processor.size=3"
    a, b = job(*shared, "models.a=1.10", "models.b=y", "models.b.revision=1.10", *own).per_model().values()
    assert a == job(*shared, "model=1.10")
    assert (b.model.name, b.model.revision, b.model.dtype) == ("y", "1.10", "float16")
    assert (b.features.pooling, b.features.dtype, b.features.classes) == ("model", "float16", ["no", "1"])
    assert b.processor == {"resample": 2, "size": 3}
    with pytest.raises(PatchlineError, match="both a model and models"):
        job("model=x", "models.a=y")
    with pytest.raises(PatchlineError, match="logits come from the last layer"):
        job("features.layer=-2", "models.a=y", "models.a.features.pooling=logits")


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
        ("models.a.dtpye=float32", r"did you mean models\.a\.dtype"),
        ("models={a: {name: x, pooling: cls}}", r"did you mean models\.a\.features\.pooling"),
        ("models={a: {name: x, processor: {crop_sizes: 3}}}", r"did you mean models\.a\.processor\.crop_size"),
        ("models.a.dtype=float32", r"models\.a: it has no name"),
        ("models=[a, b]", "a key for each model"),
        ("models={ID: x}", "the column id is taken"),
        ("models={a: x, a_top_label: y}", "the column a_top_label is taken"),
        ("models={a b: x}", "the key names a column"),
        ("features.classes=[cat, cat]", "a text of its own"),
        ("processor.size={", "not a YAML value"),
    ],
)
def test_mistakes(assignment, message):
    with pytest.raises(PatchlineError, match=message):
        job(assignment)
