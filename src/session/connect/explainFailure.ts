// Some of the drivers' errors from a connect name no cause. Their words stay first, since programs match on them.
import { describeError, property } from "../../diagnostics/words.js"
import { describeEndpoint, type Endpoint } from "../../options/target.js"

export const isCertificateError = (error: unknown): boolean =>
  /certificate/i.test(String(property(error, "message"))) && property(error, "severity") === undefined

const hints: ReadonlyArray<readonly [RegExp, (where: string) => string]> = [
  [/client password must be a (non-empty )?string/, () => "the server asks for a password, and none was given"],
  [
    /^Connection (terminated unexpectedly|lost: The server closed)|ECONNRESET|EPIPE/,
    (where) =>
      `${where} closed the connection during the login. Check that it is the database's port, and whether it needs TLS`
  ],
  [
    /error establishing an SSL connection|do not match the statements/,
    (where) => `${where} did not answer as this kind of database does. Check the port`
  ]
]

/** Throws the same error, with a message that names its cause. */
export const explainFailure = (error: unknown, endpoint: Endpoint): never => {
  if (!(error instanceof Error)) throw error
  // Node gives no message when several addresses of a name have failed.
  const words = error.message || describeError(error)
  const hint = isCertificateError(error)
    ? "if the server has a private CA, give it as ssl.ca or sslrootcert"
    : hints.find(([pattern]) => pattern.test(words))?.[1](describeEndpoint(endpoint))
  const message = hint ? `${words} (${hint})` : words
  if (message === error.message) throw error
  const stack = error.stack?.replace(/^.*/, () => `${error.name}: ${message}`)
  throw Object.assign(error, { message, stack })
}
