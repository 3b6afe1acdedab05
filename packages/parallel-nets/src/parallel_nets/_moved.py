"""The module paths that pickles name."""

from parallel_nets._base import arguments
from parallel_nets._paths import engine, layer_rules, plan
from parallel_nets._storage import blueprint, stacked
from spec_core.moved import keep_path

keep_path("parallel_nets._engine", engine, plan.Plan, plan.LayerPlan)
keep_path("parallel_nets._nests", arguments)
keep_path("parallel_nets._rules", layer_rules)
keep_path("parallel_nets._stacked", stacked, blueprint.Blueprint, blueprint.Unset)
