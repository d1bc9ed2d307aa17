"""Entity vocabularies, and finding the entities that a text mentions."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from tunebook import InputError, first_few, log
from tunebook.data import read_text

from .reader import Mention

SPECIAL_ENTITIES = ("[PAD]", "[UNK]", "[MASK]", "[MASK2]")
# Thai, Japanese and Chinese have no spaces, so each of their characters is a word.
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
# These belong to their word, but are no letters to `re`: accents, and the vowels of Arabic and of India's scripts.
MARKS = "\u0300-\u036f\u064b-\u065f\u0900-\u0963\u0966-\u0dff"
WORD = re.compile(rf"(?:[^\W{UNSPACED}]|[{MARKS}])+|\S")
PREFIXED = re.compile("[a-z]{2}:")  # mLUKE's titles, such as de:Berlin

Vocabulary = dict[str, int]
Candidates = dict[str, dict[str, str]]  # {article title: {mention: entity title}}


def plain_title(title: str) -> str:
    """SQuAD's titles have underscores and percent escapes."""
    return unquote(title).replace("_", " ").strip()


def parse_vocabulary(text: str, name: str) -> Vocabulary:
    """By the name's suffix: .json is {title: id}, .jsonl the archive's records, anything else a title per line."""
    lines = text.removesuffix("\n").split("\n")
    try:
        if name.endswith(".json"):
            return {str(title): int(number) for title, number in json.loads(text).items()}
        if name.endswith(".jsonl"):
            records = [json.loads(line) for line in lines if line.strip()]
            entries = [(title, code, int(record["id"])) for record in records for title, code in record["entities"]]
            is_multilingual = len({code for _, code, _ in entries if code}) > 1
            return {
                f"{code}:{title}" if is_multilingual and title not in SPECIAL_ENTITIES else title: number
                for title, code, number in entries
            }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{name} is not an entity vocabulary ({error!r})") from None
    return {line.split("\t")[0].strip(): number for number, line in enumerate(lines) if line.strip()}


def new_vocabulary(titles: Vocabulary) -> Vocabulary:
    """Numbers the titles afresh after the special entities, since id 0 is padding."""
    names = dict.fromkeys([*SPECIAL_ENTITIES, *sorted(titles, key=titles.__getitem__)])
    return {title: number for number, title in enumerate(names)}


def titles_in(vocabulary: Vocabulary, language: str | None) -> Vocabulary:
    """Of mLUKE's titles, those of one language without their prefix. Other vocabularies stay as they are."""
    titles = [title for title in vocabulary if title not in SPECIAL_ENTITIES]
    if not (titles and all(map(PREFIXED.match, titles))):
        return vocabulary
    languages = sorted({title[:2] for title in titles})
    if language is None:
        language = "en" if "en" in languages else languages[0]
        log.info("using the entity titles of the language %s; --language chooses another", language)
    if language not in languages:
        raise InputError(
            f"the model has no entity titles in {language}, only in {first_few(languages, 30)}. Add --no-entities"
        )
    return {title[3:]: vocabulary[title] for title in titles if title[:2] == language}


def read_candidates(path: Path, encoding: str | None) -> Candidates:
    """As the file has them, so that a copy of it reads the same."""
    try:
        articles = json.loads(read_text(path, encoding=encoding)).items()
        return {name: {text: title.strip() for text, title in table.items()} for name, table in articles}
    except (ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} should hold {{article title: {{mention: entity title}}}} ({error})") from None


class Matcher:
    """Scans left to right for the longest run of whole words that is in a table."""

    def __init__(self, table: Mapping[str, str], fold: Callable[[str], str] = str) -> None:
        self._table, self._fold = table, fold
        self._folded = {fold(text): title for text, title in table.items()} if fold is not str else table
        self._beginnings = {fold(text[: word.end()]) for text in table for word in [*WORD.finditer(text)][:-1]}

    def find(self, text: str) -> Iterator[Mention]:
        words, first = [word.span() for word in WORD.finditer(text)], 0
        while first < len(words):
            start, found, following = words[first][0], None, first + 1
            for last in range(first, len(words)):
                stretch = text[start : words[last][1]]
                folded = self._fold(stretch)
                if title := self._table.get(stretch) or self._folded.get(folded):
                    found, following = Mention(start, words[last][1], title), last + 1
                if folded not in self._beginnings:
                    break
            if found:
                yield found
            first = following


class Linker:
    """Takes the spans that the data gives; else the article's candidates, in any case; else the vocabulary's titles.

    Titles must match in case: half a million of them include nearly every common word.
    """

    def __init__(self, vocabulary: Vocabulary, candidates: Candidates | None, language: str | None = None) -> None:
        self._vocabulary = vocabulary
        self._candidates = candidates and {plain_title(name): table for name, table in candidates.items()}
        self._in_language = titles_in(vocabulary, language)
        self._by_article: dict[str, Matcher] = {}
        self.unknown_titles: set[str] = set()
        self.unknown_articles: set[str] = set()

    @cached_property
    def _titles(self) -> Matcher:
        return Matcher({title: title for title in self._in_language if title not in SPECIAL_ENTITIES})

    @cached_property
    def _any_article(self) -> Matcher:
        """A question in use seldom names an article, and the model must still get entities as it did in training."""
        titles = defaultdict[str, set[str]](set)
        for table in (self._candidates or {}).values():
            for text, title in table.items():
                titles[text.lower()].add(title)
        return Matcher({text: min(own) for text, own in titles.items() if len(own) == 1}, str.lower)

    def _matcher(self, article: str) -> Matcher:
        if self._candidates is None:
            return self._titles
        if plain_title(article) not in self._candidates:
            self.unknown_articles.add(article or "(no title)")
            return self._any_article
        if article not in self._by_article:
            self._by_article[article] = Matcher(self._candidates[plain_title(article)], str.lower)
        return self._by_article[article]

    def _number(self, title: str) -> int | None:
        tables, spellings = (self._in_language, self._vocabulary), (title, plain_title(title))
        return next((table[name] for table in tables for name in spellings if name in table), None)

    def link(self, text: str, article: str, given: list[Mention] | None) -> list[tuple[int, int, int]]:
        """The start, the end and the entity's id of each mention that is in the vocabulary."""
        linked = []
        for mention in self._matcher(article).find(text) if given is None else given:
            number = self._number(mention.title)
            if number is None:
                self.unknown_titles.add(mention.title)
            else:
                linked.append((mention.start, mention.end, number))
        return linked
