import { BadOption, choice, read } from "./rules.js"
import type { DatabaseUrl } from "./url.js"

const roles = ["any", "read-write", "read-only", "primary", "standby", "prefer-standby"] as const

/** Which of several hosts to connect to, as libpq's `target_session_attrs`. */
export type ServerRole = (typeof roles)[number]

/** As libpq's `load_balance_hosts`. */
export type HostOrder = "disable" | "random"

/** Who logs in. What is left out is as in the driver's options. */
export interface Login {
  readonly user?: string
  readonly password?: string
}

export interface Endpoint {
  /** A name, an address, or the path of a Unix socket. */
  readonly host: string
  readonly port: number
  /** Dial this address instead of looking `host` up. */
  readonly address?: string | undefined
  /** Set on the endpoint of a session. */
  readonly login?: Login | undefined
}

export const describeEndpoint = ({ host, port }: Endpoint): string => (host.startsWith("/") ? host : `${host}:${port}`)

export interface Address {
  readonly url?: string | undefined
  readonly targetSessionAttrs?: ServerRole | undefined
  readonly loadBalanceHosts?: HostOrder | undefined
}

/** Where a pool connects. */
export interface Target {
  readonly endpoints: readonly [Endpoint, ...Array<Endpoint>]
  readonly role: ServerRole
  /** No role was asked for, so among the addresses of one name a writable server comes first. */
  readonly prefersWritable: boolean
  readonly order: HostOrder
  /** False when the user opens the sockets, and so may have another way to find a host. */
  readonly looksUpHosts: boolean
}

interface Fallback {
  readonly host: string
  readonly port: string | number
  readonly role: string | undefined
  readonly order: string | undefined
  readonly stream: unknown
}

/** `host` and `port` may be lists with commas. They fill in what the URL does not say. */
export const readTarget = (url: DatabaseUrl | undefined, fallback: Fallback): Target => {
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
  const asked = url?.params.target_session_attrs ?? fallback.role
  const role = asked ?? (endpoints.length > 1 ? "read-write" : "any")
  const order = url?.params.load_balance_hosts ?? fallback.order
  return {
    endpoints,
    role: read("targetSessionAttrs", role as ServerRole, choice(...roles)),
    prefersWritable: asked === undefined,
    order: read("loadBalanceHosts", order as HostOrder, choice("disable", "random")),
    looksUpHosts: !fallback.stream
  }
}
