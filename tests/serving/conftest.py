import pytest
from support import byte_tokenizer
from tiny_models import EOS

from stemloop.sampler.sampling import Reply


@pytest.fixture
def script(monkeypatch):
    """Makes the model say each text in turn, and then the last again. Returns the replies."""
    tokenizer, real = byte_tokenizer(), Reply.add

    def say(*texts):
        lines, replies = [[*tokenizer.encode(text), EOS] for text in texts], []

        def add(reply, _, *more):
            if not reply.tokens:
                replies.append(reply)
            line = lines[min(replies.index(reply), len(lines) - 1)]
            real(reply, line[len(reply.tokens)], *more)

        monkeypatch.setattr(Reply, "add", add)
        return replies

    return say
