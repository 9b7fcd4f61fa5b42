import { unescape } from "node:querystring"
import { BadOption } from "./rules.js"

export interface DatabaseUrl {
  /** Each with or without a port. Empty when the URL names none. */
  readonly hosts: ReadonlyArray<{ readonly host: string; readonly port: string }>
  readonly user: string
  readonly password: string | undefined
  readonly database: string
  /** The query parameters that have a value. */
  readonly params: Readonly<Record<string, string>>
}

const shape = /^(?:jdbc:)?([\w+.-]+):\/\/([^/?#]*@)?([^/?#]*)(.*)$/

/** A URL's limit, where 0 means none. Text that is no number is left for the option's rule to refuse. */
export const urlLimit = (text: string | undefined, unit = 1): number | undefined =>
  text === undefined ? undefined : /^\d+$/.test(text) ? Number(text) * unit || Infinity : (text as never)

const vitessTarget = /^\/[\w$:-]*@(primary|master|replica|rdonly)(?=\?|$)/i

/**
 * Reads a URL that may list several hosts, as libpq's may and pg's own parser does not allow. No error message repeats
 * any part of it, since it holds a password.
 */
export const parseUrl = (text: string, schemes: RegExp, example: string): DatabaseUrl => {
  const refusal = new BadOption(
    "url",
    `is not of the form ${example}://user:password@host:port/database. ` +
      "Leave out any quotes around it, and percent-encode / ? and # in the password (%2F, %3F, %23) " +
      "and @ in the database (%40)."
  )
  const [, scheme = "", credentials = "", hostList = "", rest = ""] = shape.exec(text.trim()) ?? []
  const url = URL.parse(`db://${credentials}host${rest}`)
  const hosts = hostList
    .split(",")
    .flatMap((host) => (host ? [URL.parse(`db://${host.replace(/^:/, "localhost:")}`)] : []))
  // A later @ means that the password had an unescaped / ? or #, so that part of it now looks like a host. Vitess's
  // `db@replica` is the exception.
  const cutShort = /^[^=]*@|(^\?|#).*@/.test(credentials ? rest.replace(vitessTarget, "/") : rest)
  if (!url || !schemes.test(scheme.toLowerCase()) || /;\w+=/.test(url.pathname) || cutShort || hosts.includes(null))
    throw refusal
  return {
    hosts: hosts.map((host) => ({ host: unescape(host!.hostname).replace(/^\[|\]$/g, ""), port: host!.port })),
    user: url.searchParams.get("user") || unescape(url.username),
    password: url.searchParams.get("password") || unescape(url.password) || undefined,
    database: unescape(url.pathname.slice(1)),
    params: Object.fromEntries([...url.searchParams].filter(([, value]) => value !== ""))
  }
}

/** A driver's limit on connections as a `maxSize`. No server takes more than this. */
export const sizeOf = (limit: number | undefined): number | undefined => limit && Math.min(Math.ceil(limit), 300_000)
