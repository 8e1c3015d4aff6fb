"""Streams that the openai SDK reads on threads, and how two runs of one request are compared."""

import math
import threading
from concurrent.futures import Future

from benchmarks.server import wait_for

_IDS = ("id", "item_id", "call_id")
# The clock and the prefix cache decide these.
_INCIDENTAL = ("created", "created_at", "completed_at", "cached_tokens")


def comparable(events):
    """Ids are numbered as they first appear, so an id that changes within a stream still shows."""
    numbers = {}

    def clean(value, name=None):
        if isinstance(value, dict) and "cache_read_input_tokens" in value:  # Messages' usage
            value = dict(value)
            value["input_tokens"] += value.pop("cache_read_input_tokens")
        if isinstance(value, dict):
            return {key: clean(each, key) for key, each in value.items() if key not in _INCIDENTAL}
        if isinstance(value, list):
            return [clean(each) for each in value]
        return numbers.setdefault(value, len(numbers)) if name in _IDS else value

    def choice_of(event):
        return event["choices"][0]["index"] if event.get("choices") else math.inf

    return clean(sorted(events, key=choice_of))  # choices take turns as their workers happen to


class Reading:
    """Collects what `open_stream()` yields, as plain JSON."""

    def __init__(self, open_stream):
        self.events, self._done = [], Future()
        threading.Thread(target=self._run, args=(open_stream,), daemon=True).start()

    def _run(self, open_stream):
        try:
            for event in open_stream():
                self.events.append(event if isinstance(event, dict) else event.to_dict())
            self._done.set_result(self.events)
        except Exception as error:
            self._done.set_exception(error)

    @property
    def done(self):
        return self._done.done()

    def reach(self, num_events, within_s=60):
        wait_for(lambda: len(self.events) >= num_events or self.done, within_s)
        assert not self.done, f"it ended too soon: {self.result()[-2:]}"

    def result(self):
        return self._done.result(timeout=400)
