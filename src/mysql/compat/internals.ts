// Everything that this library uses of mysql2 beyond its documented API. `checkClient` and `checkPool` look for it.
//
// Unlike pg, mysql2 does not run unmodified on a stream of ours. It does TLS and compression itself, so that stream
// would carry only opaque bytes, and it would still have to be told that a reset has dropped its prepared statements.
import { EventEmitter } from "node:events"
import type { Socket } from "node:net"
import mysql from "mysql2"
import { UnsupportedDriver } from "../../options/installed.js"

export type CommandCallback = (error: unknown, ...results: Array<unknown>) => void

/** What `query`, `execute` and the like return. Each emits `end`, unless the connection dies first. */
export interface Command extends EventEmitter {
  readonly sql?: string
  readonly timeout?: number
}

interface CommandInternals extends Command {
  /** The callback that the command was given, if any. */
  onResult?: CommandCallback | undefined
  /** Only a text query has these. */
  readonly _queryOptions?: unknown
  /** The timer of `timeout`, which `start` sets by calling `_setTimeout`. */
  queryTimeout?: NodeJS.Timeout | null
  _setTimeout(): void
  /** Writes the command. Returns nothing if no reply is to come, as when its values could not be encoded. */
  start(this: Command, packet: undefined, client: unknown): unknown
}

/** One packet from the server. mysql2 may reuse the object for the next one. */
export interface Packet {
  peekByte(): number
  isEOF(): boolean
  eofStatusFlags(): number
  eofWarningCount(): number
  asError(encoding: string): Error
  skip(bytes: number): void
  readLengthCodedNumber(): unknown
  readInt16(): number
  readInt32(): number
}

interface ClientInternals {
  readonly stream: Socket & { _host?: string | null }
  readonly config: { charsetNumber: number; readonly clientFlags: number; readonly compress: boolean }
  readonly serverCapabilityFlags: number
  /** The command that mysql2 is running. */
  _command: unknown
  readonly _handshakePacket: { readonly serverVersion: string }
  readonly _paused: boolean
  /** What `execute` has prepared. */
  readonly _statements: { clear(): void }
  /** Newer versions choose by this how to escape strings. */
  serverStatus: number
  addCommand: (command: object) => unknown
  /** Without a packet, it starts `_command`. */
  handlePacket(packet?: Packet): void
  write: (bytes: Buffer) => void
  _resetSequenceId(): void
  _bumpSequenceId(count: number): void
}

/** mysql2's pool, as a subclass sees it. */
export interface PoolInternals extends EventEmitter {
  readonly config: { readonly connectionConfig: mysql.ConnectionOptions }
  query(...args: Array<unknown>): unknown
  execute(...args: Array<unknown>): unknown
  getConnection(callback: () => void): void
  releaseConnection(connection: { release(): void }): void
  end(callback?: () => void): void
  promise(kind?: PromiseConstructor): EventEmitter
}

/** The exports that mysql2's types leave out, or describe in another way. */
const untyped = mysql as unknown as {
  readonly ConnectionConfig: {
    new (options: object): mysql.ConnectionOptions
    getSSLProfile(name: string): object
  }
  readonly Pool: (new (options: object) => PoolInternals) & {
    readonly prototype: { getConnection(this: object, callback: unknown): void }
  }
  readonly PoolConnection: { readonly prototype: { promise(this: unknown, kind: unknown): unknown } }
  createQuery(options: object, values: undefined, callback: CommandCallback, config: object): Command
}

export const internalsOf = (client: mysql.Connection): ClientInternals => client as unknown as ClientInternals

// Checking that all of it is there.

const unsupported = (part: string): Error => new UnsupportedDriver("mysql2", part, "3")

const findMissing = (owner: string, object: unknown, names: string): Error | undefined => {
  const missing = names.split(" ").find((name) => !(name in Object(object)))
  return missing ? unsupported(`${owner}.${missing}`) : undefined
}

/** Gives an error that names the first part that this version of mysql2 lacks. */
export const checkClient = (client: mysql.Connection): Error | undefined =>
  findMissing("Connection", client, "stream serverCapabilityFlags _command _handshakePacket _paused _statements") ??
  findMissing("Connection", client, "addCommand handlePacket write _resetSequenceId _bumpSequenceId") ??
  findMissing("Connection._statements", internalsOf(client)._statements, "clear") ??
  findMissing("ConnectionConfig", client.config, "charsetNumber clientFlags compress") ??
  findMissing("exports", untyped, "createQuery") ??
  findMissing(
    "Query",
    makeQuery({ sql: "" }, () => {}),
    "onResult _queryOptions queryTimeout _setTimeout start"
  )

const checkPacket = (packet: Packet): Error | undefined =>
  findMissing("Packet", packet, "peekByte isEOF eofStatusFlags eofWarningCount asError") ??
  findMissing("Packet", packet, "skip readLengthCodedNumber readInt16 readInt32")

/** The same as `checkClient`, for what `createPool` needs before it has a connection. */
export const checkPool = (): Error | undefined =>
  findMissing("Pool", untyped.Pool?.prototype, "getConnection") ??
  findMissing("PoolConnection", untyped.PoolConnection?.prototype, "promise") ??
  findMissing("ConnectionConfig", untyped.ConnectionConfig, "getSSLProfile")

// The connection.

export const socketOf = (client: mysql.Connection): Socket => internalsOf(client).stream

export const serverVersionOf = (client: mysql.Connection): string => internalsOf(client)._handshakePacket.serverVersion

/** The capability flags that both client and server have. */
export const capabilitiesOf = (client: mysql.Connection): number =>
  internalsOf(client).config.clientFlags & internalsOf(client).serverCapabilityFlags

export const isCompressed = (client: mysql.Connection): boolean => internalsOf(client).config.compress

/** The character set in which mysql2 encodes statements. It follows a `SET NAMES`. */
export const charsetOf = (client: mysql.Connection): number => internalsOf(client).config.charsetNumber

/** Has mysql2 forget its prepared statements without closing each, which a reset makes needless. */
export const forgetPrepared = (client: mysql.Connection): void =>
  void collectCommands(client, () => internalsOf(client)._statements.clear())

/** Tells mysql2 that the session has no prepared statements any more, and is back in the character set `charset`. */
export const noteReset = (client: mysql.Connection, charset: number): void => {
  forgetPrepared(client)
  internalsOf(client).config.charsetNumber = charset
}

/** mysql2 names no host to TLS when the host is an address, and Node then checks the certificate for localhost. */
export const nameHostForTls = (client: mysql.Connection, host: string): void => {
  internalsOf(client).stream._host = host
}

/** The TLS settings that mysql2 ships under a name, such as "Amazon RDS". */
export const tlsProfile = (name: string): object | undefined => {
  try {
    return untyped.ConnectionConfig.getSSLProfile(name)
  } catch {
    return undefined
  }
}

// Reading and writing beside mysql2.

/** Shows each packet to `take`, after TLS and compression. mysql2 gets only those for which it gives false. */
export const interceptPackets = (client: mysql.Connection, take: (packet: Packet) => boolean): void => {
  const internals = internalsOf(client)
  const deliver = internals.handlePacket.bind(internals)
  let isChecked = false
  internals.handlePacket = (packet) => {
    // A paused client keeps the packet, and comes here with it again.
    if (!packet || internals._paused) return deliver(packet)
    const error = isChecked ? undefined : checkPacket(packet)
    if (error) return void internals.stream.destroy(error)
    isChecked = true
    if (!take(packet)) deliver(packet)
  }
}

export const isErrorPacket = (packet: Packet): boolean => packet.peekByte() === 0xff

export const readError = (packet: Packet): Error => packet.asError("utf8")

/** The number in an error packet, which mysql2 can still read afterwards. */
export const peekErrorNumber = (packet: Packet): number => {
  packet.skip(1)
  const errno = packet.readInt16()
  packet.skip(-3)
  return errno
}

/** The server's status flags, if this is an EOF packet. */
export const readEofStatus = (packet: Packet): number | undefined =>
  packet.isEOF() ? packet.eofStatusFlags() : undefined

/** Whether an EOF packet counts any warnings. */
export const hasWarnings = (packet: Packet): boolean => packet.eofWarningCount() !== 0

/** Reads the first reply to a prepare. Lists of parameters and of columns follow, where there are any. */
export const readPrepared = (packet: Packet): { readonly id: number; readonly lists: number } | undefined => {
  if (packet.peekByte() !== 0) return undefined
  packet.skip(1)
  return { id: packet.readInt32(), lists: Math.sign(packet.readInt16()) + Math.sign(packet.readInt16()) }
}

/** The status flags, if this is an OK packet. mysql2 does not get to see that packet, so it is told the flags. */
export const readOkStatus = (client: mysql.Connection, packet: Packet): number | undefined => {
  if (packet.peekByte() !== 0) return undefined
  // The header, the affected rows and the insert id come first.
  packet.skip(1)
  packet.readLengthCodedNumber()
  packet.readLengthCodedNumber()
  return (internalsOf(client).serverStatus = packet.readInt16())
}

/** Writes a whole command, through TLS and compression. */
export const writeCommand = (client: mysql.Connection, bytes: Buffer): void => {
  const internals = internalsOf(client)
  if (internals.config.compress) internals._resetSequenceId()
  if (internals.stream.writable) internals.write(bytes)
}

/** The running command is about to be written again, so its replies are numbered from the start. */
export const restartReplies = (client: mysql.Connection): void => {
  internalsOf(client)._resetSequenceId()
  internalsOf(client)._bumpSequenceId(1)
}

// Commands.

export const isRunningCommand = (client: mysql.Connection): boolean => Boolean(internalsOf(client)._command)

/** Calls back once mysql2 is running no command. It runs a few of its own accord, such as closing a statement. */
export const whenNoCommand = (client: mysql.Connection, callback: () => void): void => {
  if (!isRunningCommand(client)) return callback()
  internalsOf(client).addCommand({ execute: () => (process.nextTick(whenNoCommand, client, callback), true) })
}

/** Makes a query without the client's `query` method, which tracers patch. */
export const makeQuery = (options: mysql.QueryOptions, callback: CommandCallback): Command =>
  untyped.createQuery(options, undefined, callback, {})

/** Makes a call on the client, and gives the commands that it made instead of letting them start. */
export const collectCommands = <A>(client: mysql.Connection, call: () => A): [A, Array<Command>] => {
  const internals = internalsOf(client)
  const commands: Array<Command> = []
  const { addCommand } = internals
  const collect = (command: object): unknown => (commands.push(command as Command), command)
  internals.addCommand = collect
  try {
    return [call(), commands]
  } finally {
    if (internals.addCommand === collect) internals.addCommand = addCommand
  }
}

/** Has mysql2 run a command. One that is `internal` avoids `addCommand`, which tracers patch, and so gets no span. */
export const startCommand = (client: mysql.Connection, command: Command, internal: boolean | undefined): void => {
  const internals = internalsOf(client)
  if (!internal || internals._command) return void internals.addCommand(command)
  internals._command = command
  internals.handlePacket()
}

/** When mysql2 comes to write this command, `send` gets the bytes instead. mysql2 then waits for the reply as usual. */
export const divertWrite = (client: mysql.Connection, command: Command, send: (bytes: Buffer) => void): void => {
  const internals = internalsOf(client)
  const target = command as CommandInternals
  // oxlint-disable-next-line typescript/unbound-method -- it is called on the command
  const { start } = target
  target.start = (packet, connection) => {
    const { write } = internals
    const chunks: Array<Buffer> = []
    let awaitsReply: unknown
    internals.write = (bytes) => void chunks.push(bytes)
    try {
      awaitsReply = start.call(command, packet, connection)
    } finally {
      internals.write = write
    }
    if (!awaitsReply) for (const chunk of chunks) internals.write(chunk)
    else if (chunks.length === 0) throw unsupported("commands that go through Connection.write")
    else send(chunks.length === 1 ? chunks[0]! : Buffer.concat(chunks))
    return awaitsReply
  }
}

export const isTextQuery = (command: Command): boolean => (command as CommandInternals)._queryOptions !== undefined

/** A command without a callback reports by events. */
export const hasCallback = (command: Command): boolean => Boolean((command as CommandInternals).onResult)

/** Starts a command's `timeout` now. mysql2 would wait until it is written, which a stalled cleaning puts off for ever. */
export const startTimeout = (command: Command): void => {
  const target = command as CommandInternals
  target._setTimeout()
  target._setTimeout = () => {}
  command.on("end", () => clearTimeout(target.queryTimeout ?? undefined))
}

/** Tells `onError` of a command's errors, whether it reports by callback or by events. Its callback runs only once. */
export const watchErrors = (command: Command, onError: (error: unknown) => void): void => {
  const target = command as CommandInternals
  const { onResult } = target
  if (!onResult) return void command.prependListener("error", onError)
  let answered = false
  target.onResult = (error, ...results) => {
    if (answered) return
    answered = true
    if (error) onError(error)
    onResult.call(command, error, ...results)
  }
}

/** Gives a command an error that did not come from the server. mysql2 tells only callbacks, and a stream would wait. */
export const failCommand = (command: Command, error: unknown): void => {
  const target = command as CommandInternals
  if (target.onResult) return target.onResult(error)
  const emit = command.emit.bind(command)
  // mysql2 itself reports the loss to an `execute` whose statement was being prepared.
  command.emit = (event: string, ...args: Array<unknown>) => event !== "error" && emit(event, ...args)
  if (command.listenerCount("error") > 0) emit("error", error)
}

/** Gives a command that was never started the result of a statement without rows. */
export const answerCommand = (command: Command, header: unknown): void => {
  const { onResult } = command as CommandInternals
  if (onResult) onResult.call(command, null, header, undefined)
  else command.emit("result", header, 0)
  command.emit("end")
}

/** ER_QUERY_INTERRUPTED */
export const isCancelled = (error: unknown): boolean => (error as { errno?: unknown } | undefined)?.errno === 1317

/** Has a running command's caller get `error` in place of the server's for a cancel. A callback can also have it `atOnce`. */
export const abortCommand = (command: Command, error: Error, atOnce: boolean): void => {
  const target = command as CommandInternals
  const { onResult } = target
  const emit = command.emit.bind(command)
  const reworded = <A>(given: A): A | Error => (isCancelled(given) ? error : given)
  command.emit = (event: string, first: unknown, ...rest: Array<unknown>) =>
    emit(event, event === "error" ? reworded(first) : first, ...rest)
  if (!onResult) return
  target.onResult = (given, ...results) => onResult(reworded(given), ...results)
  // The callback is the one of `watchErrors` by now, which passes only the first answer on.
  if (atOnce) process.nextTick(onResult, error)
}

/** The statement that `prepare` gives would add its commands to the client directly. This hands them to `add`. */
export const divertPrepared = (preparing: Command, config: object, add: (command: Command) => void): void => {
  const target = preparing as CommandInternals
  const { onResult } = target
  target.onResult = (error, statement) => {
    if (statement)
      Object.assign(statement, { _connection: { config, addCommand: (command: Command) => (add(command), command) } })
    onResult?.(error, statement)
  }
}

// The pool that `createPool` returns.

/** Takes `{ config: { connectionConfig } }`. If mysql2 lacks it, this module still loads, and `checkPool` says so. */
export const BasePool: new (options: object) => PoolInternals = untyped.Pool ?? EventEmitter

/** Programs read this field to learn whether a pool has been ended. */
export const markAsEnded = (pool: PoolInternals): void => void Object.assign(pool, { _closed: true })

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
  return (callback) => untyped.Pool.prototype.getConnection.call(full, callback)
}

/**
 * The options as mysql2 keeps them, from which its pool formats statements. Logging them shows no secret. What a program
 * assigns to them, such as a new password, is also put in `amendments`, for later connections.
 */
export const configOf = (options: object, amendments: object): mysql.ConnectionOptions => {
  const config = new untyped.ConnectionConfig(options)
  for (const name in config)
    if (/^password|^ssl$/.test(name)) Object.defineProperty(config, name, { enumerable: false })
  const set = (_: object, name: string, value: unknown): boolean =>
    Reflect.set(config, name, value) && (name === "pool" || Reflect.set(amendments, name, value))
  return new Proxy(config, { set })
}

/** Makes a lent client an `instanceof` mysql2's pooled connections. Its methods remain the guarded ones. */
export const markAsPooled = (connection: mysql.Connection): mysql.PoolConnection =>
  Object.setPrototypeOf(connection, untyped.PoolConnection.prototype) as mysql.PoolConnection

/** What `promise()` gives on a pooled connection. */
export const promiseFor = (connection: mysql.Connection, kind: PromiseConstructor | undefined): unknown =>
  untyped.PoolConnection.prototype.promise.call(connection, kind)
