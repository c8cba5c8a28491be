import pytest

from patchline import PatchlineError
from patchline.text import without_secrets


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("sftp://user:password@example.org/photos", "sftp://example.org/photos"),
        ("https://token@example.org/a@2x.jpg?signature=1", "https://example.org/a@2x.jpg"),
        ("HTTPS://example.org/a.jpg?signature=1", "HTTPS://example.org/a.jpg"),
        ("s3://bucket/shard-?.tar", "s3://bucket/shard-?.tar"),
    ],
)
def test_credentials_in_a_url_are_not_stored(given, stored):
    assert without_secrets(given) == stored


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("https://me:word@host/a b.jpg?sig=a%2Fb&n=1: gone", "https://host/a b.jpg?...: gone"),
        ("'http://host/a?0123456789abcdef' (http://host/?k=v).", "'http://host/a?...' (http://host/?...)."),
        ("http://host/shard-?.tar is wrong (did you mean local?)", None),
        ("a.jpg?w=200 is missing", None),
    ],
)
def test_an_error_shows_no_password_or_signature(message, shown):
    assert str(PatchlineError(message)) == (shown or message)
