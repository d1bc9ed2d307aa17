"""Exact match and F1, by the rules of SQuAD's official scripts, or of MLQA's if a language is given."""

import re
import string
import unicodedata
from collections import Counter
from functools import lru_cache

WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
ARTICLES = re.compile(r"\b(a|an|the)\b")
# What MLQA drops, for each of its languages. It takes Arabic's article from inside words too.
MLQA_ARTICLES = {
    "ar": "\u0627\u0644",
    "de": r"\b(d(er|ie|as|en|em|es)|ein(e[nmsr]?)?)\b",
    "en": ARTICLES.pattern,
    "es": r"\b(el|las?|los|un(a|as|os)?)\b",
    "hi": None,
    "vi": r"\b(cái|chiếc|của|là|những)\b",
    "zh": None,
}
# Characters that each count as a word. MLQA has only Chinese, and the others follow its rule.
SINGLE = {
    "zh": "[\u4e00-\u9fa5]",
    "ja": "[\u3040-\u30ff\u4e00-\u9fa5]",
    "th": "[\u0e00-\u0e7f]",
    "lo": "[\u0e80-\u0eff]",
    "my": "[\u1000-\u109f]",
    "km": "[\u1780-\u17ff]",
}


def words(text: str, language: str | None = None) -> list[str]:
    text = text.lower().translate(WITHOUT_PUNCTUATION)
    if language is None:
        return ARTICLES.sub(" ", text).split()
    text = "".join(character for character in text if unicodedata.category(character)[0] != "P")
    if articles := MLQA_ARTICLES.get(language):
        text = re.sub(articles, " ", text)
    return (re.sub(SINGLE[language], r" \g<0> ", text) if language in SINGLE else text).split()


@lru_cache(maxsize=1)
def unspaced_language(passage: str) -> str | None:
    """The language without spaces whose characters outnumber the passage's other words, if there is one."""
    if passage.isascii():
        return None
    counts = {code: len(re.findall(pattern, passage)) for code, pattern in SINGLE.items()}
    commonest = max(counts, key=counts.__getitem__)
    if commonest == "ja" and counts["zh"] > 0.9 * counts["ja"]:  # Chinese that quotes a Japanese name
        commonest = "zh"
    others = re.findall(r"[^\W\d]+", re.sub(SINGLE[commonest], " ", passage))
    return commonest if counts[commonest] > len(others) else None


def score_answer(
    prediction: str, answers: list[str], *, version_2: bool, language: str | None = None
) -> tuple[float, float]:
    """Exact match and F1 from 0 to 1, each against its best gold answer."""
    predicted, golds = words(prediction, language), [words(answer, language) for answer in answers]
    if version_2:
        golds = [gold for gold in golds if gold] or [[]]

    def f1(gold: list[str]) -> float:
        if not (gold and predicted):
            return float(version_2 and gold == predicted)
        return 2 * (Counter(gold) & Counter(predicted)).total() / (len(gold) + len(predicted))

    return float(predicted in golds), max(map(f1, golds))
