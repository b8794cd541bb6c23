"""Writes the synthetic DROP sample beside this file.

Its phrases were written and translated by a language model.
"""

import json
import random
from pathlib import Path

from babel.numbers import format_decimal

PHRASES = {
    "en": {
        "towns": ["Oslo", "Lima", "Cairo", "Rome", "Delhi", "Tokyo"],
        "fact": "In {year}, {town} had {trees} trees. ",
        "difference": "How many more trees did {0} have than {1}?",
        "total": "How many trees did {0} and {1} have together?",
        "count": "How many cities are named?",
        "more": "Which city had more trees, {0} or {1}?",
        "all": "Which cities are named?",
        "when": "When were the trees of {0} counted?",
    },
    "de": {
        "towns": ["Oslo", "Lima", "Kairo", "Rom", "Delhi", "Tokio"],
        "fact": "Im Jahr {year} hatte {town} {trees} Bäume. ",
        "difference": "Wie viele Bäume mehr hatte {0} als {1}?",
        "total": "Wie viele Bäume hatten {0} und {1} zusammen?",
        "count": "Wie viele Städte werden genannt?",
        "more": "Welche Stadt hatte mehr Bäume, {0} oder {1}?",
        "all": "Welche Städte werden genannt?",
        "when": "Wann wurden die Bäume in {0} gezählt?",
    },
    "zh": {
        "towns": ["奥斯陆", "利马", "开罗", "罗马", "德里", "东京"],
        "fact": "{year} 年， {town} 有 {trees} 棵树。 ",
        "difference": "{0} 比 {1} 多多少棵树？",
        "total": "{0} 和 {1} 共有多少棵树？",
        "count": "文中提到了几个城市？",
        "more": "{0} 和 {1} 哪个城市的树更多？",
        "all": "文中提到了哪些城市？",
        "when": "{0} 的树是何时统计的？",
    },
    "fa": {
        "towns": ["اسلو", "لیما", "قاهره", "رم", "دهلی", "توکیو"],
        "fact": "در سال {year} شهر {town} {trees} درخت داشت. ",
        "difference": "{0} چند درخت بیشتر از {1} داشت؟",
        "total": "{0} و {1} روی هم چند درخت داشتند؟",
        "count": "نام چند شهر آمده است؟",
        "more": "کدام شهر درخت بیشتری داشت، {0} یا {1}؟",
        "all": "نام کدام شهرها آمده است؟",
        "when": "درختان {0} چه زمانی شمرده شد؟",
    },
}
PERSIAN = str.maketrans("0123456789,", "۰۱۲۳۴۵۶۷۸۹٬")
PASSAGES = {"train": 20, "dev": 4, "test": 8}


def passage(name, language):
    """Return a passage with its questions. One `name` gives the same facts in every language."""
    rng, phrases = random.Random(name), PHRASES[language]
    towns = rng.sample(phrases["towns"], rng.randint(2, 4))
    trees = rng.sample(range(200, 9000), len(towns))
    years = [rng.randint(1950, 2020) for _ in towns]

    def local(text):
        return text.translate(PERSIAN) if language == "fa" else text

    text = "".join(
        phrases["fact"].format(
            year=local(str(year)), town=town, trees=local(format_decimal(count, locale=language))
        )
        for town, count, year in zip(towns, trees, years, strict=True)
    )
    answers = {
        "difference": {"number": str(abs(trees[0] - trees[1]))},
        "total": {"number": str(trees[0] + trees[1])},
        "count": {"number": str(len(towns))},
        "more": {"spans": [towns[trees[1] > trees[0]]]},
        "all": {"spans": towns},
        "when": {"date": {"year": local(str(years[0]))}},
    }
    asked = {"difference": towns[:2] if trees[0] > trees[1] else towns[1::-1]}
    pairs = [
        {
            "question": phrases[what].format(*asked.get(what, towns)),
            "answer": answer,
            "query_id": f"{name}-{what}",
        }
        for what, answer in answers.items()
    ]
    return {"passage": text.strip(), "qa_pairs": pairs}


if __name__ == "__main__":
    for split, count in PASSAGES.items():
        for language in PHRASES if split == "test" else ["en"]:
            names = [f"{split}{number}" for number in range(1, count + 1)]
            lines = [
                f'"{name}": {json.dumps(passage(name, language), ensure_ascii=False)}'
                for name in names
            ]
            text = "{\n" + ",\n".join(lines) + "\n}\n"
            Path(__file__).with_name(f"{language}.drop-{split}.json").write_text(
                text, encoding="utf-8"
            )
