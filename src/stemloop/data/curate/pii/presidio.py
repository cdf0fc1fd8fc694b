"""Finding people's names and identity numbers with Presidio."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from stemloop.data.curate.pii.detect import PiiMatch
from stemloop.data.curate.text_cache import TextCache
from stemloop.errors import InputError, first_line, require

ID_RECOGNIZERS = ("UsPassportRecognizer", "UsLicenseRecognizer", "UsBankRecognizer")
MIN_SCORE = 0.4  # an identity number reaches it only near a word such as "passport"
CHUNK = 20_000  # characters; spaCy's memory grows with the text
OVERLAP = 200
_NAME_PART = re.compile(r"(?<![\w@.])[^\W\d_]{2,}(?![\w@]|\.\w)")
NOT_NAMES = {"mr", "mrs", "ms", "dr", "de", "la", "van", "von", "the", "and", "of"}


class Presidio:
    """`model` is an installed spaCy pipeline, or its folder."""

    def __init__(self, model: str) -> None:
        presidio = require("presidio_analyzer", "presidio", "--presidio")
        recognizers = require("presidio_analyzer.predefined_recognizers", "presidio", "--presidio")
        spacy = require("spacy", "presidio", "--presidio")
        try:
            pipeline = spacy.load(str(Path(model).expanduser()), exclude=["parser"])
        except (OSError, ValueError, ImportError, AttributeError) as error:
            raise InputError(
                f"can't load the spaCy pipeline {model} ({first_line(error)}); "
                "install one, as with: python -m spacy download en_core_web_lg"
            ) from error
        if not {"PERSON", "PER"} & {x for labels in pipeline.pipe_labels.values() for x in labels}:
            raise InputError(f"the spaCy pipeline {model} does not find people's names")
        self.model, self.language = model, pipeline.lang
        # Presidio's own loader would download a missing pipeline, and its e-mail recognizer a list
        # of domains. So it gets a loaded pipeline, and only the recognizers that are used.
        engine = presidio.nlp_engine.SpacyNlpEngine()
        engine.nlp = {self.language: pipeline}
        used = [
            getattr(recognizers, name)(supported_language=self.language)
            for name in ("SpacyRecognizer", *ID_RECOGNIZERS)
        ]
        languages = [self.language]
        registry = presidio.RecognizerRegistry(used, supported_languages=languages)
        self.entities = ["PERSON", *(each.supported_entities[0] for each in used[1:])]
        analyzer = presidio.AnalyzerEngine(registry, engine, supported_languages=languages)
        self.analyze = analyzer.analyze
        self._find_cached = TextCache(self._find)  # system prompts recur

    def __reduce__(self) -> tuple[Callable[[str], "Presidio"], tuple[str]]:
        """Only its name is sent to a worker process, which loads the pipeline once."""
        return _load_presidio, (self.model,)

    def __call__(self, texts: Iterable[str]) -> Iterator[PiiMatch]:
        for text in texts:
            for start in range(0, len(text), CHUNK):
                yield from self._find_cached(text[start : start + CHUNK + OVERLAP])

    def _find(self, text: str) -> list[PiiMatch]:
        found = []
        results = self.analyze(text, self.language, self.entities, score_threshold=MIN_SCORE)
        for result in sorted(results, key=lambda result: (result.start, result.entity_type)):
            span = text[result.start : result.end]
            if result.entity_type != "PERSON":
                found.append(PiiMatch("id", span, re.sub(r"[\W_]", "", span).upper()))
                continue
            # Word by word, so that "Ann" agrees with "Ann Lee".
            parts = (part for part in _NAME_PART.findall(span) if part.lower() not in NOT_NAMES)
            found += [PiiMatch("name", part, part.lower()) for part in parts]
        return found


@lru_cache(1)
def _load_presidio(model: str) -> Presidio:
    return Presidio(model)
