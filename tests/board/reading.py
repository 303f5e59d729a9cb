"""Reading a page as a person, or their browser, would."""

import re
from html import unescape

from django.urls import reverse
from django.utils.html import strip_tags
from django.utils.http import urlencode


def url(name, *args, **query):
    return reverse(f"board:{name}", args=args) + (f"?{urlencode(query, doseq=True)}" if query else "")


def words(response):
    return " ".join(unescape(strip_tags(response.text)).split())


def hidden_fields(response):
    return dict(re.findall(r'<input type="hidden" name="([\w-]+)" value="([^"]*)"', response.text))


def rows(response):
    """The worker table from the top: its groups' headings and its workers' ids."""
    found = re.findall(r'scope="colgroup">([^<]+)<|href="/workers/\d+">([^<]+)<', response.text)
    return [unescape(group or worker) for group, worker in found]


def errors_beside(response, field):
    found = re.search(rf'id="id_{field}_error">(.*?)</p>', response.text)
    return unescape(strip_tags(found[1])) if found else ""


def secret_on(response):
    return re.search(r'<pre id="secret"[^>]*>([^<]+)', response.text)[1]
