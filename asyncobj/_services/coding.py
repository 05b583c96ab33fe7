"""Pickles and unpickles a service's objects on the thread that asks, apart from any message."""

import dataclasses
from typing import cast

from asyncobj._call.call import Call
from asyncobj._call.loading import Unpickling
from asyncobj._call.promise import Outcome, Promise
from asyncobj._call.results import Into, Objects
from asyncobj._codec import inline, load
from asyncobj._compat import devices
from asyncobj._protocol.requests import Encoded, Send


class Coder:
    def __init__(self, opening: Call) -> None:
        self._opening = opening
        self._options = dataclasses.replace(opening.options, copy=True)
        # Built-in data up to this size needs no call, which would take many times longer.
        limit = min(self._options.context.max_bytes, load.LARGE_PICKLE)
        self._max_plain_bytes = 0 if self._options.weights_only else limit

    def encode(self, obj: object) -> Encoded:
        """Capture an object, which may then be sent any number of times."""
        scalar = inline.dump_scalar(obj)
        if scalar and len(scalar) <= self._max_plain_bytes:
            return scalar
        return self._call(self._opening.caller).encode({0: obj})[0]

    def decode(self, arrived: Encoded | Exception) -> object:
        """Load an object, which this thread's streams may then use."""
        if type(arrived) is bytes and len(arrived) <= self._max_plain_bytes:
            plain = inline.load_plain(arrived)
            if plain is not inline.NOT_PLAIN:
                return plain
        if isinstance(arrived, Exception):
            raise arrived
        loaded = Promise()
        loaded.settle(self.load(arrived, self._opening.caller))
        return loaded.read()

    def load(self, encoded: Encoded, caller: devices.Caller, into: Into | None = None) -> Outcome:
        """Load an object under a caller's modes and on its stream. `into`'s write must be due."""
        unpickling = Unpickling(self._call(caller), {0: encoded}, into=into)
        unpickling.run(may_import=True)
        outcome = unpickling.outcome
        assert outcome
        if outcome.failed:
            return outcome
        return dataclasses.replace(outcome, value=cast(Objects, outcome.value)[0])

    def _call(self, caller: devices.Caller) -> Call:
        """Return a call that is never submitted. It gives the codec its options and site."""
        session, request = self._opening.session, self._opening.request
        name, site = request.name, request.site
        call = Call(session, self._options, name, Send(0), timeout=0, site=site, caller=caller)
        call.ignore()
        return call
