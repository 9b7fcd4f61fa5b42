// The default export is for programs that import the driver whole.
export * from "./named/pg.js"
export * as default from "./named/pg.js"
