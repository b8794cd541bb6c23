"""What tables and W&B say about an experiment, from its settings."""

from metalearn.config.settings import ModelSettings, Task
from metalearn.data.languages import base_language
from metalearn.runs.manifest import CellFacts
from metalearn.training.recipe import Recipe


def recipe_facts(recipe: Recipe) -> CellFacts:
    """Describe the experiment that ends in this stage.

    `zero_shot` is judged from the settings alone, without reading the data.
    """
    auxiliary = [stage for stage in recipe.chain if not stage.for_target]
    tasks = {name: stage.tasks[name] for stage in auxiliary for name in stage.trained_on}
    languages = {
        task.language if task.language and task.kind == "nli" else name
        for name, task in tasks.items()
    }
    last = auxiliary[-1] if auxiliary else recipe
    source = last.task_source()
    main = recipe.tasks[recipe.target or recipe.trained_on[0]]
    return CellFacts(
        model=recipe.model,
        method=last.method if auxiliary else "none",
        shot=last.settings.get("shot", recipe.settings.get("shot")),
        languages="+".join(sorted(languages)) or "none",
        tasks=[name for name in tasks if name != recipe.target],
        task_source=source.title if source else None,
        finetune=recipe.method if recipe.for_target else "none",
        examples_per_class=recipe.settings["examples_per_class"],
        seed=recipe.seed,
        target=recipe.target,
        kind=main.kind,
        language=main.language,
        zero_shot=recipe.target is not None and not trains_on_the_like_of(recipe, main),
    )


def trains_on_the_like_of(recipe: Recipe, target: Task) -> bool:
    """Whether the chain trains on the target's kind and language, or on one of its files."""
    for task in (stage.tasks[name] for stage in recipe.chain for name in stage.trained_on):
        language = base_language(task.language)
        if language and (task.kind, language) == (target.kind, base_language(target.language)):
            return True
        if any(one in target.train + target.unlabelled for one in task.train + task.unlabelled):
            return True
    return False


def differences(ours: Recipe, theirs: Recipe) -> list[str]:
    """The settings in which two experiments differ, but for their seed and precision."""

    def settings(recipe: Recipe) -> dict[str, object]:
        common = {*ModelSettings.model_fields, "target"} - {"seed", "precision"}
        own = {
            f"{stage.label}.{key}": value
            for stage in recipe.chain
            for key, value in stage.method_settings().identity().items()
        }
        tasks = {name: task for stage in recipe.chain for name, task in stage.tasks.items()}
        return recipe.model_dump(include=common) | own | {"data": tasks}

    first, second = settings(ours), settings(theirs)
    return sorted(key for key in first.keys() | second.keys() if first.get(key) != second.get(key))
