export * as ConnectionPool from "./ConnectionPool.js"
export * from "./PoolError.js"
