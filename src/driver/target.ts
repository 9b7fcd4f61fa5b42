import { readFileSync } from "node:fs"
import type { ConnectionOptions } from "node:tls"
import { badOption } from "../config/rules.js"
import { readChoice } from "../config/settings.js"
import { describeError } from "../insight/words.js"
import type { DatabaseUrl } from "./url.js"
import type { Endpoint } from "./Wire.js"

const roles = ["any", "read-write", "read-only", "primary", "standby", "prefer-standby"] as const

/** Which of several hosts to connect to, as libpq's `target_session_attrs`. */
export type ServerRole = (typeof roles)[number]

/** Where a pool connects. */
export interface Target {
  readonly endpoints: readonly [Endpoint, ...Array<Endpoint>]
  readonly role: ServerRole
}

/** `host` and `port` may be lists with commas. They fill in what the URL does not say. */
export const readTarget = (
  url: DatabaseUrl | undefined,
  fallback: { readonly host: string; readonly port: string | number; readonly role: string | undefined }
): Target => {
  const ports = String(url?.params.port ?? fallback.port).split(",")
  const listed = url?.hosts.length && !url.params.host ? url.hosts : undefined
  const hosts = listed ?? (url?.params.host ?? fallback.host).split(",").map((host) => ({ host, port: "" }))
  const endpoints = hosts.map(({ host, port: own }, index): Endpoint => {
    const port = Number(own || url?.hosts[index]?.port || (ports[index] ?? ports[0]))
    if (!Number.isInteger(port) || port < 1 || port > 65_535) {
      throw badOption("port", "is not a port. Set it to a whole number from 1 to 65535.")
    }
    return { host: host.trim(), port }
  }) as [Endpoint, ...Array<Endpoint>]
  const role = url?.params.target_session_attrs ?? fallback.role ?? (endpoints.length > 1 ? "read-write" : "any")
  return { endpoints, role: readChoice("targetSessionAttrs", role as ServerRole, roles) }
}

/** The TLS settings of a URL or the environment, under libpq's names. The last three are paths. */
export interface TlsParams {
  readonly sslmode: string | undefined
  readonly sslrootcert: string | undefined
  readonly sslcert: string | undefined
  readonly sslkey: string | undefined
}

const modes = ["require", "disable", "allow", "prefer", "verify-ca", "verify-full", "no-verify"] as const

/** Merges the `ssl` option over the URL's settings. Every mode that uses TLS checks the certificate, bar `no-verify`. */
export const readTls = (
  params: TlsParams,
  option: boolean | ConnectionOptions | undefined
): ConnectionOptions | false => {
  const mode = readChoice("sslmode", params.sslmode as (typeof modes)[number] | undefined, modes)
  const wanted = Object.values(params).some(Boolean) ? mode !== "disable" : Boolean(option)
  if (!wanted) return false
  const file = (name: keyof TlsParams, field: string): ConnectionOptions => {
    const path = params[name]
    try {
      return path && path !== "system" ? { [field]: readFileSync(path, "utf8") } : {}
    } catch (error) {
      throw badOption(name, `names a file that cannot be read: ${describeError(error)}. Correct the path.`)
    }
  }
  const given = typeof option === "object" ? option : {}
  return {
    ...file("sslrootcert", "ca"),
    ...file("sslcert", "cert"),
    ...file("sslkey", "key"),
    ...(mode === "no-verify" && { rejectUnauthorized: false }),
    ...(mode === "verify-ca" && { checkServerIdentity: () => undefined }),
    ...given,
    // pg hides the key of any ssl object that it has seen, so a spread would lose it.
    ...(given.key && { key: given.key })
  }
}
