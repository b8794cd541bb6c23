"""Writes the synthetic sample beside this file.

Its phrases are model-written and its labels follow by rule. A premise says that someone does
something somewhere. Leaving out who or where gives an entailment, denying the deed or moving it a
contradiction, and adding a companion a neutral pair. No premise is in two splits.

A QA passage is a few such premises. Its question asks where someone is, who may not be in it.
"""

import itertools
import json
import random
from pathlib import Path

# For each language: people, deeds as (affirmed, denied), places, and companions.
PHRASES = {
    "en": (
        "The teacher|The doctor|The farmer|The student|The driver|The cook",
        "is eating/is not eating|is working/is not working|is singing/is not singing"
        "|is reading/is not reading|is waiting/is not waiting|is dancing/is not dancing",
        "in the garden|in the kitchen|at the station|in the park|at the market",
        "with a friend|with a neighbour|with two children",
    ),
    "es": (
        "El maestro|El médico|El granjero|El estudiante|El conductor|El cocinero",
        "come/no come|trabaja/no trabaja|canta/no canta|lee/no lee|espera/no espera|baila/no baila",
        "en el jardín|en la cocina|en la estación|en el parque|en el mercado",
        "con un amigo|con un vecino|con dos niños",
    ),
    "de": (
        "Der Lehrer|Der Arzt|Der Bauer|Der Student|Der Fahrer|Der Koch",
        "isst/isst nicht|arbeitet/arbeitet nicht|singt/singt nicht|liest/liest nicht"
        "|wartet/wartet nicht|tanzt/tanzt nicht",
        "im Garten|in der Küche|am Bahnhof|im Park|auf dem Markt",
        "mit einem Freund|mit einem Nachbarn|mit zwei Kindern",
    ),
    "fr": (
        "Le professeur|Le médecin|Le fermier|L'étudiant|Le chauffeur|Le cuisinier",
        "mange/ne mange pas|travaille/ne travaille pas|chante/ne chante pas|lit/ne lit pas"
        "|attend/n'attend pas|danse/ne danse pas",
        "dans le jardin|dans la cuisine|à la gare|dans le parc|au marché",
        "avec un ami|avec un voisin|avec deux enfants",
    ),
    "fa": (
        "معلم|پزشک|کشاورز|دانشجو|راننده|آشپز",
        "غذا می‌خورد/غذا نمی‌خورد|کار می‌کند/کار نمی‌کند|آواز می‌خواند/آواز نمی‌خواند"
        "|مطالعه می‌کند/مطالعه نمی‌کند|منتظر است/منتظر نیست|می‌رقصد/نمی‌رقصد",
        "در باغ|در آشپزخانه|در ایستگاه|در پارک|در بازار",
        "با یک دوست|با یک همسایه|با دو کودک",
    ),
}
SOMEONE = {"en": "Someone", "es": "Alguien", "de": "Jemand", "fr": "Quelqu'un", "fa": "کسی"}
SCENES = {"train": slice(0, 100), "dev": slice(100, 130), "test": slice(130, 180)}


def sentence(language, person, deed, *circumstances):
    verb_last = language == "fa"
    words = [person, *circumstances, deed] if verb_last else [person, deed, *circumstances]
    return " ".join(words) + "."


def rows(language, scenes, rng):
    people, deeds, places, companions = (phrases.split("|") for phrases in PHRASES[language])
    for who, what, where in scenes:
        person, (does, does_not), place = people[who], deeds[what].split("/"), places[where]
        premise = sentence(language, person, does, place)
        elsewhere = rng.choice([other for other in places if other != place])
        entailed = rng.choice([(person, does), (SOMEONE[language], does, place)])
        denied = rng.choice(
            [(person, does_not), (person, does_not, place), (person, does, elsewhere)]
        )
        yield premise, sentence(language, *entailed), "entailment"
        yield premise, sentence(language, person, does, rng.choice(companions)), "neutral"
        yield premise, sentence(language, *denied), "contradiction"


def questions(count, rng):
    people, deeds, places, _ = (phrases.split("|") for phrases in PHRASES["fa"])
    for _ in range(count):
        asked, passage, answers = rng.choice(people), "", []
        for person in rng.sample(people, rng.randint(3, 5)):
            place = rng.choice(places)
            if person == asked:
                answers.append([len(passage) + len(person) + 1, place])
            passage += sentence("fa", person, rng.choice(deeds).partition("/")[0], place) + " "
        yield {"question": f"{asked} کجاست؟", "passage": passage.strip(), "answers": answers}


def main():
    rng = random.Random(0)
    scenes = list(itertools.product(range(6), range(6), range(5)))
    rng.shuffle(scenes)
    for language, (split, part) in itertools.product(PHRASES, SCENES.items()):
        if split != "test" or language == "fa":
            lines = [
                "premise\thypothesis\tlabel",
                *map("\t".join, rows(language, scenes[part], rng)),
            ]
            Path(__file__).with_name(f"{language}.{split}.tsv").write_text(
                "\n".join(lines) + "\n", encoding="utf-8"
            )
    for split, count in (("train", 150), ("dev", 40)):
        lines = [
            json.dumps(question, ensure_ascii=False) + "\n" for question in questions(count, rng)
        ]
        Path(__file__).with_name(f"fa.qa-{split}.jsonl").write_text(
            "".join(lines), encoding="utf-8"
        )


if __name__ == "__main__":
    main()
