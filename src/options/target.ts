import { BadOption, choice, read } from "./rules.js"
import type { DatabaseUrl } from "./url.js"

const roles = ["any", "read-write", "read-only", "primary", "standby", "prefer-standby"] as const

/** Which of several hosts to connect to, as libpq's `target_session_attrs`. */
export type ServerRole = (typeof roles)[number]

export interface Endpoint {
  /** A name, an address, or the path of a Unix socket. */
  readonly host: string
  readonly port: number
  /** Dial this address instead of looking `host` up. */
  readonly address?: string | undefined
}

export interface Address {
  readonly url?: string | undefined
  readonly targetSessionAttrs?: ServerRole | undefined
}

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
    const inAuthority = url?.params.port ? "" : own || url?.hosts[index]?.port
    const port = Number(inAuthority || (ports[index] ?? ports[0]))
    if (!Number.isInteger(port) || port < 1 || port > 65_535) {
      throw new BadOption("port", "is not a port. Set it to a whole number from 1 to 65535.")
    }
    return { host: host.trim(), port }
  }) as [Endpoint, ...Array<Endpoint>]
  const role = url?.params.target_session_attrs ?? fallback.role ?? (endpoints.length > 1 ? "read-write" : "any")
  return { endpoints, role: read("targetSessionAttrs", role as ServerRole, choice(...roles)) }
}
