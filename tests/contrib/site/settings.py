"""The jobs and the model are in $SITE_DATABASE. A second alias has neither."""

import os
from pathlib import Path

import django

from oarlock import Retry

SECRET_KEY = "for tests"
DEBUG = True
INSTALLED_APPS = ["lab", "oarlock.contrib.django"]
ROOT_URLCONF = "lab.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

url = os.environ["SITE_DATABASE"]
if url.startswith("sqlite"):
    database = {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": Path(url.removeprefix("sqlite:///")),
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
    }
else:
    from psycopg.conninfo import conninfo_to_dict

    given = conninfo_to_dict(url)
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": given.pop("dbname"),
        "USER": given.pop("user"),
        "OPTIONS": given | {"application_name": "site"},
    }
DATABASES = {
    "default": database | {"ATOMIC_REQUESTS": True, "CONN_MAX_AGE": None},
    "other": {"ENGINE": "django.db.backends.sqlite3", "NAME": "other.db"},
}
OARLOCK = {"TASK_MODULES": ["lab.django_tasks"] if django.VERSION >= (6,) else []}
TASKS = {
    "default": {"BACKEND": "oarlock.contrib.django.backend.OarlockBackend", "QUEUES": ["default", "mail"]},
    "patient": {
        "BACKEND": "oarlock.contrib.django.backend.OarlockBackend",
        "OPTIONS": {"retry": Retry(attempts=3, delay=60), "timeout": 30},
    },
    "immediate": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"},
}
if os.environ.get("SITE_WITHOUT_MIGRATIONS"):
    MIGRATION_MODULES = {"lab": None, "oarlock": None}
