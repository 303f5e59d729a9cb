"""Django's settings, from the environment. With nothing set, everything works."""

import hashlib
import os
from pathlib import Path
from urllib.parse import urlsplit

import django_stubs_ext
import environ
import platformdirs
from csp.constants import NONE, SELF
from django.core.exceptions import ImproperlyConfigured

from fleetcontrol.guard.outbound import spare_loopback
from fleetcontrol.guard.settings import unquoted
from fleetcontrol.settings.environment import read_or_create_secret_key, read_public_url
from fleetcontrol.settings.logs import logging_config
from fleetcontrol.settings.oidc import read_oidc

django_stubs_ext.monkeypatch()
env = environ.Env()
_typed_data_dir = os.environ.get("FLEETCONTROL_DATA_DIR", "").strip()
for _name, _value in os.environ.items():
    if _name.startswith("FLEETCONTROL_") or _name in ("DATABASE_URL", "REDIS_URL"):
        os.environ[_name] = unquoted(_value)
spare_loopback()


def _seconds(name: str, default: int) -> int:
    typed = env.str(name, "").strip() or str(default)
    if not (typed.isdecimal() and 1 <= int(typed) <= 86_400):
        raise ImproperlyConfigured(f"{name} must be a whole number of seconds, from 1 to 86400.")
    return int(typed)


DATA_DIR = Path(env.str("FLEETCONTROL_DATA_DIR", "").strip() or platformdirs.user_data_dir("fleetcontrol")).expanduser()
DATA_DIR = DATA_DIR.resolve()
if (
    _typed_data_dir != unquoted(_typed_data_dir)
    and (_literal := Path(_typed_data_dir, "fleetcontrol.sqlite3")).exists()
):
    raise ImproperlyConfigured(
        f"The quotes in FLEETCONTROL_DATA_DIR are no part of the path, yet {_literal.resolve()} exists. "
        f"Move its folder to {DATA_DIR}, or delete it."
    )
DATA_DIR.mkdir(mode=0o700, parents=True, exist_ok=True)
KEY_FILE, OLD_KEYS_FILE = DATA_DIR / "secret-key", DATA_DIR / "old-secret-keys"
GIVEN_KEY = env.str("FLEETCONTROL_SECRET_KEY", "").strip()
GIVEN_OLD_KEY = env.str("FLEETCONTROL_OLD_SECRET_KEY", "").strip()
SECRET_KEY = GIVEN_KEY or read_or_create_secret_key(KEY_FILE)
DEBUG = False

# Where people reach the board. Without it, links use the address that `serve` listens on.
PUBLIC_URL = read_public_url(env.str("FLEETCONTROL_PUBLIC_URL", ""))
SERVED_AT = env.str("FLEETCONTROL_SERVED_AT", "http://127.0.0.1:8000")
_public = urlsplit(PUBLIC_URL)
FORCE_SCRIPT_NAME = _public.path or None
CSRF_TRUSTED_ORIGINS = [f"{_public.scheme}://{_public.netloc}"] if PUBLIC_URL else []
# Proxies ask the gate with their client's Host. No link that leaves a response is built from that header.
ALLOWED_HOSTS = ["*"]

if _database_url := env.str("DATABASE_URL", "").strip():
    _database = env.db_url_config(_database_url)
else:
    _database = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(DATA_DIR / "fleetcontrol.sqlite3")}
if _database["ENGINE"] == "django.db.backends.sqlite3":
    _options = {
        "transaction_mode": "IMMEDIATE",
        "timeout": 5,
        "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL",
    }
else:
    _options = {"connect_timeout": 3, "tcp_user_timeout": 15_000}
_database["OPTIONS"] = _options | _database.get("OPTIONS", {})
DATABASES = {"default": {"CONN_MAX_AGE": 300, "CONN_HEALTH_CHECKS": True} | _database}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

REDIS_URL = env.str("REDIS_URL", "").strip()
# How often the sweep runs.
TICK_SECONDS = 0.5
PAGE_EVERY_SECONDS = _seconds("FLEETCONTROL_PAGE_EVERY_SECONDS", 300)
TAKE_FOR_SECONDS = _seconds("FLEETCONTROL_TAKE_FOR_SECONDS", 1800)
if EMAIL_URL := env.str("FLEETCONTROL_EMAIL_URL", "").strip():
    if urlsplit(EMAIL_URL).scheme not in ("smtp", "smtp+tls", "smtp+ssl"):
        raise ImproperlyConfigured("FLEETCONTROL_EMAIL_URL must start with smtp://, smtp+tls:// or smtp+ssl://.")
    _email = env.email_url_config(EMAIL_URL)
    _usual_port = 465 if _email.get("EMAIL_USE_SSL") else 587 if _email.get("EMAIL_USE_TLS") else 25
    vars().update(_email, EMAIL_PORT=_email["EMAIL_PORT"] or _usual_port)
EMAIL_TIMEOUT = 10
DEFAULT_FROM_EMAIL = env.str("FLEETCONTROL_EMAIL_FROM", "").strip() or f"fleetcontrol@{_public.hostname or 'localhost'}"

# Off, DRF serves the feed, acknowledgements and the gate by itself, at a thread for each waiting worker.
FRONT = env.bool("FLEETCONTROL_FRONT", True)
DATA_UPLOAD_MAX_MEMORY_SIZE = 1024 * 1024
DATA_UPLOAD_MAX_NUMBER_FIELDS = 2000

INSTALLED_APPS = [
    "fleetcontrol",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.humanize",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "allauth",
    "allauth.account",
    "allauth.mfa",
    "django_htmx",
    "drf_spectacular",
    "drf_spectacular_sidecar",
    "rest_framework",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "csp.middleware.CSPMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "fleetcontrol.api.parsing.ignore_trailing_slash",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "allauth.account.middleware.AccountMiddleware",
    "django_htmx.middleware.HtmxMiddleware",
]
ROOT_URLCONF = "fleetcontrol.front.urls"

# A wheel carries templates/ and static/ inside the package; a checkout has them beside it.
_package = Path(__file__).parents[1]
_assets = _package if (_package / "templates").is_dir() else _package.parent
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [_assets / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "builtins": [
                "fleetcontrol.board.tags",
                "fleetcontrol.board.narrowing",
                "fleetcontrol.board.resumes",
                "django.contrib.humanize.templatetags.humanize",
            ],
            "libraries": {"calls": "fleetcontrol.board.paging", "schedules": "fleetcontrol.board.schedules"},
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ],
        },
    },
]
STATIC_URL = f"{_public.path}/static/"
STATICFILES_DIRS = [_assets / "static"]
WHITENOISE_USE_FINDERS = True

AUTH_USER_MODEL = "fleetcontrol.User"
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]
AUTHENTICATION_BACKENDS = ["allauth.account.auth_backends.AuthenticationBackend"]
LOGIN_URL = ACCOUNT_LOGOUT_REDIRECT_URL = "account_login"
LOGIN_REDIRECT_URL = "board:overview"
ACCOUNT_EMAIL_VERIFICATION = "none"
ACCOUNT_PRESERVE_USERNAME_CASING = False
ACCOUNT_SESSION_REMEMBER = True
# allauth counts failures by account and by address, which a proxy makes everyone's. Either lets a stranger lock an
# owner out of a stop, so the adapter has a throttle of its own.
ACCOUNT_RATE_LIMITS = False
ACCOUNT_ADAPTER = "fleetcontrol.logins.passwords.Adapter"
MFA_TOTP_ISSUER = f"fleetcontrol {_public.hostname or ''}".strip().replace(":", "-")
OIDC = read_oidc(os.environ)
SSO_SESSION_SECONDS = _seconds("FLEETCONTROL_OIDC_SESSION_SECONDS", 12 * 3600)
SSO_RECHECK_SECONDS = _seconds("FLEETCONTROL_OIDC_RECHECK_SECONDS", 300)
SSO_GRACE_SECONDS = _seconds("FLEETCONTROL_OIDC_GRACE_SECONDS", 24 * 3600)
SOCIALACCOUNT_REQUESTS_TIMEOUT = 5

# Browsers share cookies between ports, so two installations on one host need names of their own.
# So does each path: a cookie left at a wider one would hide the new one, and nobody could log in.
_installation = hashlib.sha256(f"cookie:{SECRET_KEY}{_public.path}".encode()).hexdigest()[:8]
SESSION_ENGINE = "fleetcontrol.logins.sessions"
SESSION_COOKIE_NAME = f"fleetcontrol-session-{_installation}"
CSRF_COOKIE_NAME = f"fleetcontrol-csrf-{_installation}"
SESSION_COOKIE_PATH = CSRF_COOKIE_PATH = _public.path or "/"
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = _public.scheme == "https"
CSRF_COOKIE_HTTPONLY = True
CONTENT_SECURITY_POLICY = {
    "DIRECTIVES": {
        **{name: [NONE] for name in ("default-src", "base-uri", "frame-ancestors")},
        **{name: [SELF] for name in ("script-src", "style-src", "img-src", "connect-src", "form-action")},
    },
}
if _public.scheme == "https":
    SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    # Short, since a browser that holds it lets no owner past a certificate that has just expired.
    SECURE_HSTS_SECONDS = 3600
    SILENCED_SYSTEM_CHECKS = [
        # Redirecting to https is the proxy's job: workers and probes may call over plain HTTP behind it.
        "security.W008",
        # HSTS for subdomains, and preloading it, would bind hosts that are not this server's.
        "security.W005",
        "security.W021",
    ]

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": ["fleetcontrol.api.authentication.BearerAuthentication"],
    "DEFAULT_PERMISSION_CLASSES": ["fleetcontrol.api.authentication.TokenKindPermission"],
    "DEFAULT_PARSER_CLASSES": ["fleetcontrol.api.parsing.ObjectParser"],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_CONTENT_NEGOTIATION_CLASS": "fleetcontrol.api.parsing.AlwaysJSON",
    "DEFAULT_SCHEMA_CLASS": "fleetcontrol.api.schema.Schema",
    "EXCEPTION_HANDLER": "fleetcontrol.api.errors.render_error",
}
SPECTACULAR_SETTINGS = {
    "TITLE": "fleetcontrol",
    "DESCRIPTION": (
        "Pause or stop a fleet of AI agents, and see who has not obeyed. "
        "Send and receive JSON, with the header `Authorization: Bearer TOKEN`. Times are RFC 3339 in UTC."
    ),
    "VERSION": "1",
    "OAS_VERSION": "3.1.0",
    "SCHEMA_PATH_PREFIX": "/api/v1",
    "COMPONENT_SPLIT_REQUEST": True,
    "POSTPROCESSING_HOOKS": [],
}

TIME_ZONE = "UTC"
USE_I18N = False
LOGGING = logging_config(
    format=env.str("FLEETCONTROL_LOG_FORMAT", ""), level=env.str("FLEETCONTROL_LOG_LEVEL", ""), secret_key=SECRET_KEY
)
