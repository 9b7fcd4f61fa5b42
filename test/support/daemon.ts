import { type ChildProcess, execFile, spawn } from "node:child_process"
import { once } from "node:events"
import { chownSync, existsSync, mkdtempSync, writeFileSync } from "node:fs"
import { rename, rm } from "node:fs/promises"
import { createServer, type Server } from "node:net"
import { tmpdir } from "node:os"
import { basename, join } from "node:path"
import { setTimeout as sleep } from "node:timers/promises"
import { promisify } from "node:util"
import { isRoot, pathOf, type Program } from "./programs.js"

// Database servers refuse to run as root, so root runs them as nobody.
const owner = isRoot ? { uid: 65534, gid: 65534 } : undefined

const exec = promisify(execFile)

/** Gives a listener on `port`, or nothing if the port is in use. */
const listenOn = (port: number) =>
  new Promise<Server | undefined>((resolve) => {
    const server = createServer().on("error", () => resolve(undefined))
    server.listen(port, "127.0.0.1", () => resolve(server.unref()))
  })

// The ports from 10,000 to 30,000, which is below the range that the kernel gives to outgoing connections.
const [FIRST_PORT, BLOCKS, BLOCK_SIZE] = [10_000, 500, 40]

/** Listens on a block's first port until this process ends, which keeps other test processes out of the block. */
const claimBlock = async (block: number): Promise<number> => {
  const first = FIRST_PORT + (block % BLOCKS) * BLOCK_SIZE
  return (await listenOn(first)) ? first : claimBlock(block + 1)
}

let ownBlock: Promise<number> | undefined
let portsTaken = 0

/** A port that no other test takes, even while its server is stopped. */
export const freePort = async (): Promise<number> => {
  const port = (await (ownBlock ??= claimBlock(process.pid))) + 1 + (portsTaken++ % (BLOCK_SIZE - 1))
  const listener = await listenOn(port)
  if (!listener) return freePort()
  await once(listener.close(), "close")
  return port
}

/**
 * Fills the data directory `data`. Only the first server of a test run calls `create`. Later ones copy what it made,
 * which takes a fifth of the time.
 */
const copyOrCreate = async (name: string, data: string, create: () => Promise<unknown>) => {
  const templates = process.env.TEST_TEMPLATES
  if (!templates) return create()
  const template = join(templates, name)
  if (existsSync(template)) return exec("cp", ["-Rp", template, data])
  await create()
  // The rename keeps other processes from seeing half a copy. It fails if one of them was first.
  const copy = join(mkdtempSync(join(templates, "copy-")), name)
  await exec("cp", ["-Rp", data, copy])
  await rename(copy, template).catch(() => {})
}

/** A throwaway folder, and the programs that run in it. */
export const makeServerFolder = () => {
  const dir = mkdtempSync(join(tmpdir(), "pool-test-"))
  if (owner) chownSync(dir, owner.uid, owner.gid)
  const options = { ...owner, cwd: dir, env: { PATH: process.env.PATH, HOME: dir, TMPDIR: dir } }
  let child: ChildProcess | undefined
  const isRunning = () => child !== undefined && child.exitCode === null && child.signalCode === null
  const stop = async (signal: NodeJS.Signals) => {
    if (isRunning() && child!.kill(signal)) await once(child!, "exit")
  }
  const killOnExit = () => child?.kill("SIGKILL")
  process.once("exit", killOnExit)

  const run = (program: Program, args: Array<string>) => exec(pathOf(program), args, options)

  return {
    dir,
    stop,
    run,
    /** Makes the subfolder `data` as `program` does. Every call for one program must give the same settings. */
    initialize: (program: Program, args: Array<string>) =>
      copyOrCreate(basename(program), join(dir, "data"), () => run(program, args)),
    write: (name: string, text: string) => {
      writeFileSync(join(dir, name), text, { mode: 0o600 })
      if (owner) chownSync(join(dir, name), owner.uid, owner.gid)
      return join(dir, name)
    },
    /** Starts the folder's server, and waits until `probe` succeeds. */
    serve: async (program: Program, args: Array<string>, probe: () => Promise<unknown>) => {
      let log = ""
      child = spawn(pathOf(program), args, { ...options, stdio: ["ignore", "ignore", "pipe"] })
      child.stderr!.on("data", (data) => (log = (log + data).slice(-4_000)))
      for (let attempt = 0; ; attempt++) {
        try {
          return await probe()
        } catch (cause) {
          if (!isRunning() || attempt > 3_000) throw new Error(`${program} did not start:\n${log}`, { cause })
          await sleep(20)
        }
      }
    },
    remove: async (signal: NodeJS.Signals) => {
      await stop(signal)
      process.off("exit", killOnExit)
      await rm(dir, { recursive: true, force: true })
    }
  }
}

export type ServerFolder = ReturnType<typeof makeServerFolder>

/** A self-signed certificate for localhost, which is its own private CA. */
export const makeCertificate = async (folder: ServerFolder, name: string) => {
  const [cert, key] = [join(folder.dir, `${name}.crt`), join(folder.dir, `${name}.key`)]
  const request = `req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=${name}`
  const names = "subjectAltName=DNS:localhost,IP:127.0.0.1"
  await folder.run("openssl", [...request.split(" "), "-addext", names, "-keyout", key, "-out", cert])
  return { cert, key }
}
