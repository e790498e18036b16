// Any local user can listen on the port of a local cluster that is down. So over plain HTTP the page, like the command,
// makes a request only once the controller has shown that it knows the token, and seals the token for that process.
// See `hasched.model.proof` and `hasched.controller.api.seals`.

const bytes = (text) => new TextEncoder().encode(text);
const hex = (buffer) => [...new Uint8Array(buffer)].map((byte) => byte.toString(16).padStart(2, "0")).join("");

// Plain HTTP is a secure context only on loopback, and no controller serves it anywhere else.
export const needsProof = location.protocol === "http:" && isSecureContext;

async function seal(token, rawKey) {
  const key = await crypto.subtle.importKey("raw", rawKey, "AES-GCM", false, ["encrypt"]);
  const iv = crypto.getRandomValues(new Uint8Array(12));
  return `${hex(iv)}.${hex(await crypto.subtle.encrypt({ name: "AES-GCM", iv }, key, bytes(token)))}`;
}

// Gives {authorization} where the controller has proven itself. Else the {status} of its answer, which may be a lie.
export async function challenge(token, signal) {
  const hash = hex(await crypto.subtle.digest("SHA-256", bytes(token)));
  const key = await crypto.subtle.importKey("raw", bytes(hash), { name: "HMAC", hash: "SHA-256" }, false, ["sign"]);
  const sign = (...words) => crypto.subtle.sign("HMAC", key, bytes(words.join("\0")));
  const named = location.hostname.endsWith("localhost");
  let response;
  for (const host of named ? ["127.0.0.1", "::1"] : [location.hostname.replace(/^\[|\]$/g, "")]) {
    const query = { token_id: hash.slice(0, 12), nonce: crypto.randomUUID(), host, port: location.port || "80" };
    response = await fetch(`v1/proof?${new URLSearchParams(query)}`, { signal, redirect: "error" });
    const { proof, salt } = response.ok ? await response.json() : {};
    if (proof === hex(await sign("server", query.nonce, host, query.port))) {
      return { authorization: `Sealed ${query.token_id}.${await seal(token, await sign("seal", salt))}` };
    }
    if (response.status !== 403) break;
  }
  return { status: response.status };
}
