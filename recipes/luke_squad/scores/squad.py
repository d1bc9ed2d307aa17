"""Exact match and F1, by the rules of SQuAD's official scripts, or of MLQA's if a language is given."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Mapping
from itertools import groupby
from statistics import fmean

# The gold answers by question id. An unanswerable question has none.
Gold = Mapping[str, list[str]]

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
# Characters that each count as a word. Japanese and Thai are not in MLQA, and follow its rule for Chinese.
SINGLE = {"zh": "[\u4e00-\u9fa5]", "ja": "[\u3040-\u30ff\u4e00-\u9fa5]", "th": "[\u0e00-\u0e7f]"}


def words(text: str, language: str | None = None) -> list[str]:
    text = text.lower().translate(WITHOUT_PUNCTUATION)
    if language is None:
        return ARTICLES.sub(" ", text).split()
    text = "".join(character for character in text if unicodedata.category(character)[0] != "P")
    if articles := MLQA_ARTICLES.get(language):
        text = re.sub(articles, " ", text)
    return (re.sub(SINGLE[language], r" \g<0> ", text) if language in SINGLE else text).split()


def unspaced_language(gold: Gold) -> str | None:
    """The language that most answers are in, if it is one without spaces."""
    answers = [texts[0] for texts in gold.values() if texts]
    counts = {code: sum(bool(re.search(pattern, text)) for text in answers) for code, pattern in SINGLE.items()}
    commonest = max(counts, key=counts.__getitem__)
    return commonest if 2 * counts[commonest] > len(answers) else None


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


def has_unanswerable(gold: Gold) -> bool:
    return not all(gold.values())


def score_predictions(gold: Gold, predictions: Mapping[str, str], language: str | None = None) -> dict[str, float]:
    """In percent. A question without a prediction scores 0."""
    version_2 = has_unanswerable(gold)
    each = {
        name: score_answer(predictions[name], answers, version_2=version_2, language=language)
        if name in predictions
        else (0.0, 0.0)
        for name, answers in gold.items()
    }
    parts = {"": list(gold)}
    if version_2:
        parts["has_answer_"] = [name for name in gold if gold[name]]
        parts["no_answer_"] = [name for name in gold if not gold[name]]

    scores: dict[str, float] = {}
    for prefix, names in parts.items():
        if names:
            scores[f"{prefix}exact_match"] = 100 * fmean(each[name][0] for name in names)
            scores[f"{prefix}f1"] = 100 * fmean(each[name][1] for name in names)
            scores[f"{prefix}samples"] = len(names)
    return scores


def best_threshold(
    gold: Gold, spans: Mapping[str, str], null_odds: Mapping[str, float], language: str | None = None
) -> dict[str, float]:
    """The --no-answer-threshold with the best F1 on this data, given each question's best span."""

    def f1(name: str, prediction: str) -> float:
        return score_answer(prediction, gold[name], version_2=True, language=language)[1]

    total = sum(f1(name, "") for name in gold)
    best = total, min(null_odds.values()) - 1
    for odds, names in groupby(sorted(gold, key=null_odds.__getitem__), key=null_odds.__getitem__):
        total += sum(f1(name, spans[name]) - f1(name, "") for name in names)
        if total > best[0]:
            best = total, odds
    return {"best_f1": 100 * best[0] / len(gold), "best_f1_threshold": best[1]}
