"""The values of `model.method`: the methods that "Facing the Hard Problems in FGVC" compares, and users' plugins."""

from collections.abc import Callable

from fungiclef.config.plugins import register_entry, validate_entry_name
from fungiclef.errors import UserError
from fungiclef.models.classifier import Classifier
from fungiclef.models.methods.dcl import DCL
from fungiclef.models.methods.maxent import MaxEnt
from fungiclef.models.methods.mpncov import MPNCOV
from fungiclef.models.methods.res50plus import Res50Plus
from fungiclef.models.methods.s3n import S3N
from fungiclef.models.methods.wsdan import WSDAN

METHODS: dict[str, type[Classifier]] = {
    "plain": Classifier,
    "res50plus": Res50Plus,
    "maxent": MaxEnt,
    "mpncov": MPNCOV,
    "wsdan": WSDAN,
    "s3n": S3N,
    "dcl": DCL,
}


def register_method[Method: type[Classifier]](name: str) -> Callable[[Method], Method]:
    """Return a decorator that makes a subclass of `Classifier` available as `model.method=name`. See docs/plugins.md.

    Example:
        >>> @fungiclef.register_method("small_logits")
        ... class SmallLogits(fungiclef.Classifier):
        ...     def loss(self, images, metadata, criterion):
        ...         logits, _ = self.predict(images, metadata)
        ...         return criterion(logits) + 0.01 * logits.square().mean()
    """
    validate_entry_name(name, "register_method")

    def register(method: Method) -> Method:
        if not (isinstance(method, type) and issubclass(method, Classifier)):
            raise UserError(f"model.method={name} must be a subclass of fungiclef.Classifier, but is {method}.")
        register_entry(METHODS, "model.method", name, method)
        return method

    return register
