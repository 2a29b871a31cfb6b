"""torchao, as transformers saves it."""

from mxfp8_plugin.checkpoint.dialects.base import Dialect, Fields
from mxfp8_plugin.checkpoint.patterns import Patterns


def _is_mxfp8(recipe: Fields) -> bool:
    data = recipe.child("_data")
    return (
        recipe.word("_type") in ("mxdynamicactivationmxweightconfig", "mxfpinferenceconfig")
        and data.child("weight_dtype").word("_data") in ("", "float8_e4m3fn")
        and data.number("block_size", 32) == 32
    )


def read(config: Fields) -> Dialect | None:
    if config.word("quant_method") != "torchao" or isinstance(config.values.get("quant_type"), str):
        return None
    recipe = config.child("quant_type").child("default")
    recipes = {"_default": recipe}
    if recipe.word("_type") in ("fqntoconfig", "modulefqntoconfig"):
        data = recipe.child("_data")
        key = "fqn_to_config" if "fqn_to_config" in data else "module_fqn_to_config"
        recipes = dict(data.child(key).children())
    ours = [name for name, recipe in recipes.items() if _is_mxfp8(recipe)]
    if not ours:
        return None
    for name, recipe in recipes.items():
        if recipe.values and name not in ours:
            raise config.mixed(name, recipe.word("_type"))
    ignored = config.names("modules_to_not_convert") + [n for n in recipes if n not in ours]
    return Dialect(
        "torchao",
        config.patterns(Patterns.of_parts, ignored),
        None if "_default" in ours else config.patterns(Patterns.of_parts, ours),
    )
