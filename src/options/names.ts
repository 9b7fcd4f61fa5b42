// Drivers skip an option that they do not know, and libraries pass on many of their own. So only near misses are refused.
import { BadOption } from "./rules.js"
import { databaseRules, poolRules } from "./settings.js"

export const poolNames: ReadonlyArray<string> = Object.keys(poolRules)
export const databaseNames: ReadonlyArray<string> = [...poolNames, ...Object.keys(databaseRules)]

/** Without case, separators or a unit. */
const fold = (name: string): string =>
  name
    .toLowerCase()
    .replace(/[-_ ]/g, "")
    .replace(/(?<=.{7})(in)?(ms|millis|milliseconds|secs?|seconds)$/, "")

/** What other pools call ours, folded. */
const otherNames: Readonly<Record<string, RegExp>> = {
  maxSize: /^(max|maxconnections|connectionlimit|max(imum)?poolsize)$/,
  minSize: /^(min|minconnections|minimumidle|minpoolsize)$/,
  maxWait: /^(queuelimit|waitforconnections)$/,
  waitTimeout: /^(acquire|connection)timeout$/,
  url: /^(connectionstring|uri|databaseurl)$/,
  replicas: /^(readreplicas?|replicaurls?)$/
}

/** Whether this many letters added, dropped, changed or swapped turn one into the other. */
const isWithin = (edits: number, a: string, b: string): boolean => {
  if (a === b || edits === 0 || Math.abs(a.length - b.length) > edits) return a === b
  if (a[0] === b[0]) return isWithin(edits, a.slice(1), b.slice(1))
  const tries = [[1, 1], [1, 0], [0, 1], ...(a[0] === b[1] && a[1] === b[0] ? [[2, 2]] : [])]
  return tries.some(([fromA, fromB]) => isWithin(edits - 1, a.slice(fromA), b.slice(fromB)))
}

/** Throws for a name that is neither `ours` nor one that `isTaken` elsewhere, and is close to one of ours. */
export const checkNames = (options: object, ours: ReadonlyArray<string>, isTaken?: RegExp): void => {
  for (const [name, value] of Object.entries(options)) {
    if (value === undefined || ours.includes(name) || isTaken?.test(name)) continue
    if (name === "replicas") throw new BadOption(name, "is one of PgSql and of Pool only. Use one of those.")
    const folded = fold(name)
    const isNear = (own: string): boolean => isWithin(own.length < 5 ? 0 : own.length < 10 ? 1 : 2, folded, fold(own))
    const meant = ours.find((own) => otherNames[own]?.test(folded)) ?? ours.find(isNear)
    if (meant) throw new BadOption(name, `is unknown here, and would have no effect. Did you mean ${meant}?`)
  }
}

/** For a method's options, which no other library shares. */
export const checkOwnOptions = (method: string, options: unknown, ours: ReadonlyArray<string>): void => {
  const remedy = (): string => `The options of ${method} are an object with ${ours.join(", ")}.`
  if (typeof options !== "object") throw new BadOption(ours[0]!, `cannot be given by itself. ${remedy()}`)
  const unknown = Object.keys(options ?? {}).find((name) => !ours.includes(name))
  if (unknown) throw new BadOption(unknown, `is unknown. ${remedy()}`)
}

// The stock SQL clients', pg's and mysql2's own names that are close to one of ours.
const STOCK = "maxConnections|minConnections|acquireTimeout"
const PG = "lock_timeout"
const PG_POOL = "max|min|connectionString|connectionTimeoutMillis|idleTimeoutMillis|maxLifetimeSeconds|query_timeout"
const MYSQL2 = "uri|password[123]"
const oneOf = (...names: Array<string>): RegExp => new RegExp(`^(${names.join("|")})$`)

export const takenBy = {
  PgPool: oneOf(PG),
  PgSql: oneOf(PG, STOCK),
  Pool: oneOf(PG, PG_POOL),
  MysqlPool: oneOf(MYSQL2),
  MysqlSql: oneOf(MYSQL2, STOCK),
  // mysql2 only warns of `acquireTimeout`, which programs still have from the package mysql.
  createPool: oneOf(MYSQL2, "connectionLimit|queueLimit|waitForConnections|acquireTimeout")
}
