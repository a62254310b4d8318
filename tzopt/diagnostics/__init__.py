"""What is wrong with a config, where, and how to mend it."""

from tzopt.diagnostics.diagnostic import ConfigError, ConfigWarning, Diagnostic, render, warn
from tzopt.diagnostics.places import Fix, Section, Source, Span, respell
from tzopt.diagnostics.report import Report, config_error
from tzopt.diagnostics.wording import listing, nearest, printable, quote, spell
