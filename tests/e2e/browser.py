"""A headless Firefox that can reach nothing, and that notes whatever a page does wrong."""

import contextlib
import os
import shutil
import socket
import sys
from pathlib import Path

import pytest

OFFLINE = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.proxy.failover_direct": False,
    "network.proxy.allow_bypass": False,
    "app.update.disabledForTesting": True,
    "app.normandy.enabled": False,
    "browser.region.update.enabled": False,
    "browser.safebrowsing.downloads.enabled": False,
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "toolkit.telemetry.enabled": False,
}
# It runs before a page's own scripts. A request that the page's policy stops counts too.
WATCH = """() => {
  window.problems = [];
  addEventListener("error", (event) => problems.push(event.message ?? event.target.tagName), true);
  addEventListener("securitypolicyviolation", (event) => problems.push(event.violatedDirective));
}"""


def find_program(name):
    beside = Path(sys.executable).parent
    found = shutil.which(name, path=beside / "FirefoxApp") or shutil.which(name, path=beside)
    return found or shutil.which(name) or pytest.skip(f"needs {name}, to drive a real browser")


@contextlib.contextmanager
def firefox():
    webdriver = pytest.importorskip("selenium.webdriver", reason="needs selenium")
    with pytest.MonkeyPatch.context() as patch, socket.socket() as dead_end:
        patch.setenv("SE_OFFLINE", "true")
        patch.setenv("SE_AVOID_STATS", "true")
        patch.setenv("MOZ_CRASHREPORTER_DISABLE", "1")
        for name in ("no_proxy", "NO_PROXY"):
            patch.setenv(name, "localhost,127.0.0.1")
        options = webdriver.FirefoxOptions()
        options.binary_location = find_program("firefox")
        options.add_argument("-headless")
        options.enable_bidi = True
        # Whatever is left of the browser's own traffic goes to a port of ours, which refuses it.
        dead_end.bind(("127.0.0.1", 0))
        proxy = {"network.proxy.type": 1}
        for scheme in ("http", "ssl"):
            proxy[f"network.proxy.{scheme}"] = "127.0.0.1"
            proxy[f"network.proxy.{scheme}_port"] = dead_end.getsockname()[1]
        for name, value in (OFFLINE | proxy).items():
            options.set_preference(name, value)
        # conda-forge's Firefox is Mozilla's build, which does not look for GTK in the environment.
        libraries = f"{Path(options.binary_location).parent}:{sys.prefix}/lib"
        env = os.environ | ({"LD_LIBRARY_PATH": libraries} if "FirefoxApp" in libraries else {})
        service = webdriver.FirefoxService(find_program("geckodriver"), env=env)
        with webdriver.Firefox(options, service) as driver:
            driver.script.pin(WATCH)
            driver.set_window_size(1400, 1000)
            yield driver


def problems(driver):
    """Lists the page's script errors, broken media, breaches of its policy, and requests."""
    requests = "performance.getEntriesByType('resource').map((entry) => entry.name)"
    return driver.execute_script(f"return [...window.problems, ...{requests}]")
