import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.needs import program
from tests.services.service import Service


class Redis(Service):
    """A Redis server that keeps no data. With `acl_file`, users saved by `ACL SAVE` survive a restart."""

    def __init__(self, *, acl_file=False):
        super().__init__()
        self.acl_file = acl_file
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def prepare(self):
        (self.folder / "users.acl").touch()

    def command(self):
        users = ["--aclfile", self.folder / "users.acl"] if self.acl_file else []
        return [program("redis-server"), "--bind", "127.0.0.1", "--port", self.port, "--save", "", *users]

    def answers(self):
        try:
            return self.execute("PING")
        except redis.ConnectionError:
            return False

    def execute(self, *command):
        """Run a command as the `default` user, who may do anything."""
        with redis.Redis.from_url(self.url, decode_responses=True, retry=Retry(NoBackoff(), 0)) as client:
            return client.execute_command(*command)
