// Everything that this library uses of mysql2 beyond its documented API. test/mysql/internals.test.ts guards it.
import type { EventEmitter } from "node:events"
import type { Socket } from "node:net"
import mysql from "mysql2"

/** What `query`, `execute` and their kin return. Each emits `end`, unless the connection dies first. */
export interface Command extends EventEmitter {
  /** Set when the command was given a callback. */
  onResult?: ((error: unknown, ...results: Array<unknown>) => void) | undefined
  sql?: string
  readonly timeout?: number
  /** Set on a text query. */
  readonly _queryOptions?: unknown
  /** The timer of `timeout`, which `start` sets by calling `_setTimeout`. */
  queryTimeout?: NodeJS.Timeout | null
  _setTimeout(): void
  /** Writes it to the socket. Returns nothing if that has failed. */
  start(packet: undefined, client: unknown): unknown
}

/** One packet from the server. */
export interface Reply {
  isEOF(): boolean
  isError(): boolean
  eofStatusFlags(): number
  asError(encoding: string): Error
  skip(bytes: number): void
  readLengthCodedNumber(): unknown
  readInt16(): number
}

export interface ClientInternals {
  readonly stream: Socket & { _host?: string | null }
  readonly config: { charsetNumber: number; clientFlags: number; compress: boolean; multipleStatements: boolean }
  readonly serverCapabilityFlags: number
  /** The command that the next reply is for. */
  _command: unknown
  readonly _handshakePacket: { readonly serverVersion: string }
  readonly _paused: boolean
  /** What `execute` has prepared. */
  readonly _statements: { clear(): void }
  /** Decides how strings are escaped. */
  serverStatus: number
  addCommand(command: object): unknown
  handlePacket(reply?: Reply): void
  write(bytes: Buffer): void
  _resetSequenceId(): void
  _bumpSequenceId(count: number): void
}

export const internalsOf = (client: mysql.Connection): ClientInternals => client as unknown as ClientInternals

/** Makes a call on the client, and gives the commands that it made instead of letting them start. */
export const collectCommands = <A>(client: mysql.Connection, call: () => A): [A, Array<Command>] => {
  const internals = internalsOf(client)
  const commands: Array<Command> = []
  // oxlint-disable-next-line typescript/unbound-method -- it is put back, not called
  const { addCommand } = internals
  const collect = (command: object): unknown => (commands.push(command as Command), command)
  internals.addCommand = collect
  try {
    return [call(), commands]
  } finally {
    if (internals.addCommand === collect) internals.addCommand = addCommand
  }
}

/** Starts one of the pool's own commands without `addCommand`, which tracers patch. */
export const startUntraced = (client: mysql.Connection, command: Command): void => {
  const internals = internalsOf(client)
  if (internals._command) return void internals.addCommand(command)
  internals._command = command
  internals.handlePacket()
}

/** Tracers see only the commands that are not `internal`. */
export const startCommand = (client: mysql.Connection, command: Command, internal: boolean | undefined): void =>
  internal ? startUntraced(client, command) : void internalsOf(client).addCommand(command)

/** Starts a command's `timeout` now. mysql2 would wait until it is written, which a stalled cleaning puts off for ever. */
export const startTimeout = (command: Command): void => {
  command._setTimeout()
  command._setTimeout = () => {}
  command.on("end", () => clearTimeout(command.queryTimeout ?? undefined))
}

/** The statement that `prepare` gives would add its commands to the client directly. This hands them to `add`. */
export const divertPrepared = (preparing: Command, config: object, add: (command: Command) => void): void => {
  const { onResult } = preparing
  preparing.onResult = (error, statement) => {
    if (statement)
      Object.assign(statement, { _connection: { config, addCommand: (command: Command) => (add(command), command) } })
    onResult?.(error, statement)
  }
}

/** mysql2 names no host to TLS when the host is an address, and Node then checks the certificate for localhost. */
export const nameHostForTls = (client: mysql.Connection, host: string): void => {
  internalsOf(client).stream._host = host
}

/** mysql2's pool, as a subclass sees it. */
export interface PoolInternals extends EventEmitter {
  readonly config: { readonly connectionConfig: mysql.ConnectionOptions }
  _closed: boolean
  query(...args: Array<unknown>): unknown
  execute(...args: Array<unknown>): unknown
  getConnection(callback: () => void): void
  releaseConnection(connection: { release(): void }): void
  end(callback?: () => void): void
  promise(kind?: PromiseConstructor): EventEmitter
}

/**
 * Makes a `getConnection` that goes through mysql2's own, and so is seen by whatever traces that. mysql2 is shown a
 * pool that is always full, and whose queue is `borrow`.
 */
export const tracedBorrow = <Callback>(
  pool: PoolInternals,
  borrow: (callback: Callback) => void
): ((callback: Callback) => void) => {
  const full = Object.assign(Object.create(pool) as object, {
    _closed: false,
    config: { connectionConfig: pool.config.connectionConfig, connectionLimit: -1, waitForConnections: true },
    emit: () => false,
    _connectionQueue: { push: borrow }
  })
  return (callback) => unlisted.Pool.prototype.getConnection.call(full, callback)
}

const unlisted = mysql as unknown as {
  readonly ConnectionConfig: {
    new (options: object): mysql.ConnectionOptions
    getSSLProfile(name: string): object
  }
  readonly Pool: { readonly prototype: { getConnection(this: object, callback: unknown): void } }
  readonly PoolConnection: { readonly prototype: { promise(this: unknown, kind: unknown): unknown } }
  createQuery(options: object, values: undefined, callback: Command["onResult"], config: object): Command
}

/**
 * The options as mysql2 keeps them, from which its pool formats statements. Logging them shows no secret, and what is
 * assigned to them is also put in `amendments`.
 */
export const configOf = (options: object, amendments: object): mysql.ConnectionOptions => {
  const config = new unlisted.ConnectionConfig(options)
  for (const name in config)
    if (/^password|^ssl$/.test(name)) Object.defineProperty(config, name, { enumerable: false })
  const set = (_: object, name: string, value: unknown): boolean =>
    Reflect.set(config, name, value) && (name === "pool" || Reflect.set(amendments, name, value))
  return new Proxy(config, { set })
}

/** Makes a lent client pass for one of mysql2's pooled connections. Its methods remain the guarded ones. */
export const markAsPooled = (connection: mysql.Connection): mysql.PoolConnection =>
  Object.setPrototypeOf(connection, unlisted.PoolConnection.prototype) as mysql.PoolConnection

/** What `promise()` gives on a pooled connection. */
export const promiseFor = (connection: mysql.Connection, kind: PromiseConstructor | undefined): unknown =>
  unlisted.PoolConnection.prototype.promise.call(connection, kind)

/** A query that is unseen by whatever has patched the client's `query` method. */
export const makeQuery = (options: mysql.QueryOptions, callback: Command["onResult"]): Command =>
  unlisted.createQuery(options, undefined, callback, {})

/** The TLS settings that mysql2 ships under a name, such as "Amazon RDS". */
export const tlsProfile = (name: string): object | undefined => {
  try {
    return unlisted.ConnectionConfig.getSSLProfile(name)
  } catch {
    return undefined
  }
}
