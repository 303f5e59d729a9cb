"""Looking for the provider's key and the agent's, wherever either passes or might be stored."""

from contextlib import suppress

from tests.gateway.process import KEYS

PROVIDER_KEY = KEYS["openai"]


class Keys:
    """The history names the keys that were found, and holds neither."""

    def __init__(self, agent_key, recorder):
        # What comes before the slash is the same in a URL and in JSON.
        self._keys = {"provider": PROVIDER_KEY.partition("/")[0].encode(), "agent": agent_key.encode()}
        self._recorder = recorder

    def found_in(self, data):
        return [whose for whose, key in self._keys.items() if key in data]

    def search(self, place, data):
        self._recorder.note("search", place=place, keys=self.found_in(data))

    def search_folder(self, name, folder):
        """A database is searched as its files, which also hold the rows that were changed or deleted."""
        found = {}
        for path in folder.rglob("*"):
            with suppress(FileNotFoundError):
                if path.is_file():
                    found |= dict.fromkeys(self.found_in(path.read_bytes()), path.name)
        self._recorder.note("search", place=" ".join([f"the files of {name}", *found.values()]), keys=list(found))
