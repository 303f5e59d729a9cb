from django import test


class Client(test.Client):
    """It reads a download to its end, as a real client does. One left unread would keep its turn for good."""

    def request(self, **request):
        response = super().request(**request)
        if response.streaming:
            response.streaming_content = [response.getvalue()]
        return response
