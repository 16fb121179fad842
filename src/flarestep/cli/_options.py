"""The arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

VALUE_FORMS = "JSON text, @FILE, or - for standard input."

WorkflowName = Annotated[str, Argument(metavar="WORKFLOW", help="The workflow's name.")]
RunId = Annotated[str, Argument(metavar="ID", help="The run's id.")]
Payload = Annotated[str | None, Argument(metavar="PAYLOAD", help=VALUE_FORMS)]

Url = Annotated[
    str | None,
    Option(
        "--url",
        metavar="URL",
        envvar="FLARESTEP_URL",
        help="The backend: https://…, cloudflare://ACCOUNT/WORKFLOW, sqlite:///FILE, postgresql://…, redis://…, "
        "or @FILE holding one.",
    ),
]
App = Annotated[
    str | None,
    Option("--app", metavar="MODULE:NAME", envvar="FLARESTEP_APP", help="The registry, by default app:registry."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON, one object on each line.")]
Timeout = Annotated[
    str | None, Option("--timeout", metavar="DURATION", help="Stop waiting after this long. The run is kept.")
]

Concurrency = Annotated[
    int | None, Option("--concurrency", metavar="N", help="The most runs to execute at once, by default 100.")
]
Lease = Annotated[
    str | None, Option("--lease", metavar="DURATION", help="How long a dead worker's runs wait, by default 30s.")
]
Retention = Annotated[
    str | None, Option("--retention", metavar="DURATION", help="How long finished runs are kept, by default 7 days.")
]
DeadLetterRetention = Annotated[
    str | None,
    Option("--dead-letter-retention", metavar="DURATION", help="How long failed runs are kept, by default 30 days."),
]
Blobs = Annotated[
    str | None, Option("--blobs", metavar="PLACE", help="A folder or s3://BUCKET/PREFIX for values over 1 MiB.")
]
Metrics = Annotated[
    str | None, Option("--metrics", metavar="[HOST:]PORT", help="Answer Prometheus there, by default on 127.0.0.1.")
]
Env = Annotated[str | None, Option("--env", metavar="MODULE:NAME", help="An object to be ctx.env.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Log details too.")]
