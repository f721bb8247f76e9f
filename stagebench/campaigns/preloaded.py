"""What each process of each test would otherwise load anew. Their nursery imports this, once."""

import importlib

from pydantic import BaseModel

from stagebench.campaigns import examination, final  # noqa: F401
from stagebench.report import page, schema
from stagebench.report.tested_arms import ArmOutcome
from stagebench.runner.saving.inputs import user_modules

for module in ("scipy.special", "scipy.stats", "torch._dynamo"):
    importlib.import_module(module)
for model in (*vars(schema).values(), ArmOutcome):
    if isinstance(model, type) and issubclass(model, BaseModel) and model is not BaseModel:
        model.model_rebuild()
for template in page.PAGES.list_templates():
    page.PAGES.get_template(template)
user_modules()  # it takes a second to learn whose each file is
