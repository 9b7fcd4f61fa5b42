import type { ConnectionOptions } from "node:tls"
import pg from "pg"
import { BadOption, choice, read } from "../../options/rules.js"
import { mergeTls, readTlsParams } from "../../options/tls.js"
import type { PgConfig } from "./PgConfig.js"

type Params = Readonly<Record<string, string>>
type Option = boolean | ConnectionOptions | undefined

/** The certificates and keys in a TLS option, without its choice of how strictly they are checked. */
const credentials = (ssl: Option): ConnectionOptions =>
  Object.fromEntries(
    (["ca", "cert", "key", "pfx", "passphrase", "crl"] as const).flatMap((name) =>
      typeof ssl === "object" && ssl[name] ? [[name, ssl[name]]] : []
    )
  )

const readSsl = (params: Params, given: Option | "no-verify", inherited: Option): ConnectionOptions | false => {
  const { env } = process
  const option = given === "no-verify" ? { rejectUnauthorized: false } : given === null ? false : given
  const stated = readTlsParams(params)
  const unstated = option === undefined && stated.mode === undefined
  if (unstated && inherited !== undefined && Object.keys(stated.fields).length === 0) {
    return mergeTls(stated, inherited)?.options ?? false
  }
  const mode = unstated ? readTlsParams({ sslmode: env.PGSSLMODE }).mode : stated.mode
  const chosen = unstated && !mode ? pg.defaults.ssl || undefined : option
  // Files named in the environment may be meant for another server, so they do not turn TLS on.
  const fromEnvironment = (name: string, field: string): Params =>
    (chosen || mode) && mode !== "disable" && !(field in stated.fields)
      ? { [name]: env[`PG${name.toUpperCase()}`]! }
      : {}
  const fields = {
    ...readTlsParams({
      ...fromEnvironment("sslrootcert", "ca"),
      ...fromEnvironment("sslcert", "cert"),
      ...fromEnvironment("sslkey", "key"),
      ...fromEnvironment("sslcrl", "crl")
    }).fields,
    ...(option !== false && credentials(inherited)),
    ...stated.fields
  }
  const asLibpq = params.uselibpqcompat === "true" && (mode === "require" || mode === "prefer")
  const libpqMode = fields.ca || credentials(chosen).ca ? "verify-ca" : "no-verify"
  return mergeTls({ mode: asLibpq ? libpqMode : mode, fields }, chosen)?.options ?? false
}

/** The fields of pg's config that say how safe the connection must be. A replica `inherits` what it leaves out. */
export const readSecurity = (params: Params, option: Option, inherits: PgConfig | undefined): PgConfig => {
  for (const name of ["require_auth", "requirepeer", ...(params.gssencmode === "require" ? ["gssencmode"] : [])]) {
    if (params[name]) throw new BadOption(name, "asks for a check that pg cannot make. Remove it, and rely on sslmode.")
  }
  const stated = params.channel_binding ?? (inherits?.requireChannelBinding ? "require" : process.env.PGCHANNELBINDING)
  const binding = read("channel_binding", stated || undefined, choice("disable", "prefer", "require"))
  return {
    ssl: readSsl(params, option, inherits?.ssl),
    requireChannelBinding: binding === "require",
    ...(binding !== "disable" && { enableChannelBinding: true })
  }
}
