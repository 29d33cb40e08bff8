"""--log-to otlp+http(s)://, through OpenTelemetry's own exporter. It is the extra `otlp`."""

import importlib
import json
import logging
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from ddpwatch import __version__
from ddpwatch.report.events.sink import SEND_TIMEOUT_S, Refused, http_error, reason
from ddpwatch.urls import Url

_SEVERITIES = {"error": "ERROR", "warning": "WARN", "info": "INFO"}


def _module(package: str, name: str) -> Any:
    """The modules for logs lost their leading underscore in 1.46."""
    try:
        return importlib.import_module(f"{package}.{name}")
    except ImportError:
        return importlib.import_module(f"{package}._{name}")


_api = _module("opentelemetry", "logs")
_sdk = _module("opentelemetry.sdk", "logs")
_exporter = _module("opentelemetry.exporter.otlp.proto.http", "log_exporter")


class OtlpSender:
    def __init__(self, url: Url) -> None:
        # These loggers would quote the URL, and land among the JSON on stderr.
        for name in ("opentelemetry", "urllib3"):
            logging.getLogger(name).propagate = False
            logging.getLogger(name).addHandler(logging.NullHandler())
        # The exporter hides why it failed and sleeps between retries, so we intercept its session.
        self._session = session = importlib.import_module("requests").Session()
        self._post = session.send
        session.send = self._send
        self._error: OSError | None = None
        session.headers.update(url.headers)  # passed to the exporter, they may replace OTEL_*'s
        self._exporter = _exporter.OTLPLogExporter(
            endpoint=url.endpoint("/v1/logs"), timeout=SEND_TIMEOUT_S, session=session
        )
        self._scope = InstrumentationScope("ddpwatch", __version__)
        self._resource = Resource.create()  # with what OTEL_* variables say
        if str(self._resource.attributes["service.name"]).startswith("unknown_service"):
            self._resource = self._resource.merge(Resource({"service.name": "ddpwatch"}))

    def send(self, lines: Sequence[bytes]) -> None:
        self._error = None
        result = self._exporter.export([self._record(json.loads(line)) for line in lines])
        if result.name != "SUCCESS":
            raise self._error or Refused(0, "the exporter gave up")

    def _send(self, request: object, **options: object) -> object:
        options["allow_redirects"] = False
        if isinstance(self._session.verify, str):  # or REQUESTS_CA_BUNDLE would overrule OTEL_*'s
            options["verify"] = self._session.verify
        try:
            response = self._post(request, **options)
        except OSError as error:
            self._error = OSError(0, reason(error))
        else:
            if response.status_code < 300:
                return response
            self._error = http_error(response.status_code)
        raise self._error

    def _record(self, event: dict[str, Any]) -> object:
        moment = datetime.fromisoformat(event.pop("timestamp").replace("Z", "+00:00"))
        severity = _SEVERITIES.get(event["level"], "INFO")
        fields = {
            "timestamp": round(moment.timestamp() * 1e6) * 1000,
            "observed_timestamp": time.time_ns(),
            "severity_text": severity,
            "severity_number": _api.SeverityNumber[severity],
            "event_name": event["event"],
            "body": event.pop("message"),
            "attributes": {name: value for name, value in event.items() if value is not None},
        }
        resource = Resource({"host.name": event["node"]}).merge(self._resource)
        if hasattr(_sdk, "LogData"):  # before 1.39
            return _sdk.LogData(_sdk.LogRecord(**fields, resource=resource), self._scope)
        return _sdk.ReadableLogRecord(_api.LogRecord(**fields), resource, self._scope)
