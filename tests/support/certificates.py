"""Self-signed certificates, each of which is its own authority."""

import subprocess

from tests.support.server import program


def certify(folder, subject, names="DNS:shop.test"):
    """Writes tls.crt, tls.key and ca.crt. Returns the certificate and the key."""
    folder.mkdir(parents=True, exist_ok=True)
    key, certificate = folder / "tls.key", folder / "tls.crt"
    request = f"req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN={subject}".split()
    options = ["-addext", f"subjectAltName={names}", "-keyout", key, "-out", certificate]
    subprocess.run([program("openssl"), *request, *options], check=True, capture_output=True)
    (folder / "ca.crt").write_bytes(certificate.read_bytes())
    return certificate.read_bytes(), key.read_bytes()
