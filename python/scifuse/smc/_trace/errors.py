"""Says where a user's code could not be traced, and what to write."""

import traceback
from typing import Any

from scifuse.smc._trace.graph import TraceError, is_ours, quoted

# These turn their arguments into plain arrays, so the first error says nothing of use.
_LIBRARIES = {
    "scipy.stats": "scipy.stats cannot be traced; write smc.logpdf.normal and the like, or rng",
    "scipy.special": "of scipy.special, only ufuncs can be traced; for logsumexp, write "
    "np.logaddexp.reduce",
    "numpy.random": "np.random cannot be traced; draw from the method's rng",
}
_MESSAGES = {
    "only integers, slices": "a NumPy array cannot take a traced index; make it a field of the "
    "model, build it with np.stack, or write smc.lookup(table, index, outside=np.nan)",
    "which has no callable": "np.array cannot mix traced values with plain ones; write np.stack",
}


def explained(error: Exception, function: Any) -> TraceError | None:
    """None if the error is the user's own."""
    code = getattr(function, "__code__", None)
    place = (code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0)
    called: list[str] = []  # from the user's last line
    for frame, line in traceback.walk_tb(error.__traceback__):
        called.append(frame.f_globals.get("__name__", ""))
        if not is_ours(frame.f_globals):
            place, called = (frame.f_code.co_filename, line), []
    advice = [text for name, text in _LIBRARIES.items() if any(m.startswith(name) for m in called)]
    advice += [text for words, text in _MESSAGES.items() if words in str(error)]
    if not advice and not isinstance(error, TraceError):
        return None
    return TraceError(f"{advice[0] if advice else error}\n  {quoted(*place)}")
