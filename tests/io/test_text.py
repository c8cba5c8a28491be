import pytest

from patchline.text import without_secrets


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("sftp://user:password@example.org/photos", "sftp://example.org/photos"),
        ("https://token@example.org/a@2x.jpg?signature=1", "https://example.org/a@2x.jpg"),
        ("s3://bucket/shard-?.tar", "s3://bucket/shard-?.tar"),
    ],
)
def test_credentials_in_a_url_are_not_stored(given, stored):
    assert without_secrets(given) == stored
