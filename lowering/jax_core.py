"""The jaxpr types of `jax.extend.core`. Importing that module would also load Pallas, which takes 30 ms."""

from jax._src.core import DropVar, Jaxpr, JaxprEqn, Literal, Primitive, Var, eval_jaxpr_p, subjaxprs

__all__ = ["DropVar", "Jaxpr", "JaxprEqn", "Literal", "Primitive", "Var", "eval_jaxpr_p", "subjaxprs"]
