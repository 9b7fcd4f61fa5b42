import { readFileSync } from "node:fs"
import type { ConnectionOptions } from "node:tls"
import { BadOption, choice, read } from "./rules.js"
import { describeError } from "../diagnostics/words.js"

/** Weakest first. */
const modes = ["disable", "no-verify", "allow", "prefer", "require", "verify-ca", "verify-full"] as const
export type TlsMode = (typeof modes)[number]

/** The spellings of the MySQL client, Connector/J, .NET, Go and Prisma, in libpq's terms. */
const otherModes: Record<string, TlsMode> = {
  disabled: "disable",
  none: "disable",
  false: "disable",
  0: "disable",
  trust: "no-verify",
  "skip-verify": "no-verify",
  "accept-invalid-certs": "no-verify",
  preferred: "prefer",
  required: "require",
  true: "require",
  1: "require",
  verifyca: "verify-ca",
  verifyfull: "verify-full",
  "verify-identity": "verify-full",
  strict: "verify-full"
}

// Names are compared in lower case, without - and _.
const modeNames = /^(sslmode|ssl|tls|usessl|sslaccept)$/
/** Boolean parameters, and the mode that each asks for when it is on. */
const switches: Record<string, TlsMode> = {
  requiressl: "require",
  encrypt: "require",
  requiresecuretransport: "require",
  ssldisabled: "disable",
  verifyservercertificate: "require",
  sslverifycert: "require",
  sslverifyservercert: "verify-full",
  sslverifyidentity: "verify-full",
  sslcheckhostname: "verify-full"
}
const files = { sslrootcert: "ca", sslca: "ca", sslcert: "cert", sslkey: "key", sslcrl: "crl" } as Record<
  string,
  string
>
const texts: Record<string, string> = {
  sslpassword: "passphrase",
  sslcipher: "ciphers",
  sslminprotocolversion: "minVersion",
  sslmaxprotocolversion: "maxVersion"
}
/** Parameters that can be ignored without making the connection less safe. */
const harmless = /^(sslnegotiation|sslsni|sslcompression|trustservercertificate)$/

const fold = (name: string): string => name.toLowerCase().replace(/[-_]/g, "")

export const isTlsParam = (name: string): boolean =>
  /ssl|tls|servercertificate|^encrypt$|securetransport/.test(fold(name))

/** What a URL says about TLS. */
export interface StatedTls {
  readonly mode: TlsMode | undefined
  readonly fields: ConnectionOptions
}

const readFile = (name: string, path: string): string => {
  try {
    return readFileSync(path, "utf8")
  } catch (error) {
    throw new BadOption(name, `names a file that cannot be read: ${describeError(error)}. Correct the path.`)
  }
}

/** A TLS parameter that is not understood is refused: to skip it could leave the connection weaker than was asked. */
export const readTlsParams = (params: Readonly<Record<string, string | undefined>>): StatedTls => {
  const asked: Array<TlsMode> = []
  const fields: Record<string, string> = {}
  let [named, trustsAny]: [TlsMode | undefined, boolean] = [undefined, false]
  for (const [name, value] of Object.entries(params)) {
    const key = fold(name)
    if (!value || !isTlsParam(name)) continue
    const word = value.trim().toLowerCase().replaceAll("_", "-")
    if (modeNames.test(key)) {
      const mode = read(name, Object.hasOwn(otherModes, word) ? otherModes[word] : (word as TlsMode), choice(...modes))
      asked.push(mode)
      if (key === "sslmode") named = mode
      trustsAny ||= mode === "no-verify"
    } else if (switches[key]) {
      const on = /^(true|1|yes|on)$/.test(read(name, word, choice("true", "false", "1", "0", "yes", "no", "on", "off")))
      if (on) asked.push(switches[key])
      trustsAny ||= !on && key === "verifyservercertificate"
    } else if (files[key]) {
      if (value === "system") asked.push("verify-full")
      else fields[files[key]] = readFile(name, value)
    } else if (texts[key]) {
      fields[texts[key]] = value
    } else if (!harmless.test(key)) {
      throw new BadOption(
        name,
        "is a TLS setting that the pool cannot honour. Use sslmode, sslrootcert or the ssl option."
      )
    }
  }
  const strongest = modes.findLast((mode) => asked.includes(mode))
  const mode = named === "disable" ? named : strongest
  return { mode: trustsAny && /^(allow|prefer|require)$/.test(mode ?? "") ? "no-verify" : mode, fields }
}

export interface Tls {
  readonly options: ConnectionOptions
  /** The mode asks for the certificate to name the host. */
  readonly checksHost: boolean
}

/** Merges the `ssl` option over what is stated. Every mode that uses TLS checks the certificate, bar `no-verify`. */
export const mergeTls = (
  { mode, fields }: StatedTls,
  option: boolean | ConnectionOptions | undefined
): Tls | undefined => {
  if (mode === "disable" || !(mode || option || Object.keys(fields).length > 0)) return undefined
  const given = typeof option === "object" ? option : {}
  const verifies = mode === "verify-ca" || mode === "verify-full"
  if (verifies && given.rejectUnauthorized === false) {
    throw new BadOption("ssl", `has rejectUnauthorized: false, but sslmode is ${mode}. Remove one of the two.`)
  }
  // A public CA signs anybody's certificate, so without a private one only the host's name says who has answered.
  const skipsHost = mode === "verify-ca" && Boolean(given.ca ?? fields.ca)
  const options = {
    ...fields,
    ...(mode === "no-verify" && { rejectUnauthorized: false }),
    ...(skipsHost && { checkServerIdentity: () => undefined }),
    ...given,
    // pg hides the key of any ssl object that it has seen, so a spread would lose it.
    ...(given.key && { key: given.key }),
    ...(verifies && { rejectUnauthorized: true })
  }
  return { options, checksHost: verifies && !skipsHost }
}
