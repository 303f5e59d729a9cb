"""The board's forms on a real server, with no browser."""

from tests.board.reading import hidden_fields
from tests.installation import OWNER, PASSWORD


def send(http, address, **fields):
    return http.post(address, data=hidden_fields(http.get(address)) | fields)


def log_in(http, board_url, name=OWNER, password=PASSWORD):
    return send(http, f"{board_url}/login", login=name, password=password)
